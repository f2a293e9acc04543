#include "shim/arbiter/member_table.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/util.h"
#include "common/settings/settings.h"
#include "shim/core/futex.h"
#include "shim/objects/context/context.h"

#define PATH_START "/dev/shm/gpusnap-pool1-" /* the digit is the version of the table's layout */
#define PATH_SIZE (sizeof PATH_START + 16 + 3 * (size_t)POOL_NAME_SIZE)
#define PLAIN "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-"

static struct {
    pthread_mutex_t lock;
    int fd;
    struct table *table;
    struct slot *own;
    uint64_t devices; /* those that `own` has been told of */
} member_table = {.lock = PTHREAD_MUTEX_INITIALIZER, .fd = -1};

static void path_of(const char *name, char ret_path[PATH_SIZE]) {
    size_t length = (size_t)snprintf(ret_path, PATH_SIZE, PATH_START "%u-", geteuid());
    for (; *name; name++)
        length += (size_t)snprintf(ret_path + length, PATH_SIZE - length,
                                   strchr(PLAIN, *name) ? "%c" : "%%%02x", (unsigned char)*name);
}

static int map_table(const char *path) {
    struct stat status;
    member_table.fd = open(path, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);
    if (member_table.fd < 0 || fstat(member_table.fd, &status) < 0)
        return fail_errno(errno, "cannot open %s", path);
    if (!S_ISREG(status.st_mode) || status.st_uid != geteuid() || status.st_nlink != 1 ||
        status.st_mode & (S_IWGRP | S_IWOTH))
        return fail(OUTCOME_REFUSED, "%s is not this user's alone", path);
    int error = posix_fallocate(member_table.fd, 0,
                                sizeof *member_table.table); /* or a store could fault */
    if (error)
        return fail_errno(error, "cannot make room for %s", path);
    void *table = mmap(NULL, sizeof *member_table.table, PROT_READ | PROT_WRITE, MAP_SHARED,
                       member_table.fd, 0);
    if (table == MAP_FAILED)
        return fail_errno(errno, "cannot map %s", path);
    member_table.table = table;
    (void)madvise(table, sizeof *member_table.table, MADV_DONTFORK);
    return 0;
}

/* This kind of lock is not passed on to children, which may outlive the member. */
static struct flock lock_of(const struct slot *slot) {
    return (struct flock){
        .l_type = F_WRLCK, .l_start = slot - member_table.table->slots, .l_len = 1};
}

/* A seat whose member has just died still tells the others that memory is on its way. */
static int take_slot(const char *path) {
    for (int pass = 0; pass < 2; pass++) {
        for (struct slot *slot = member_table.table->slots;
             slot < member_table.table->slots + MEMBER_SLOTS; slot++) {
            struct flock lock = lock_of(slot);
            if ((pass == 0 && slot->member_state != MEMBER_AWAY) ||
                fcntl(member_table.fd, F_SETLK, &lock) < 0)
                continue;
            slot->member_state = MEMBER_AWAY;
            slot->evict_request = EVICT_NONE;
            slot->gpus = slot->expiry_ns = slot->missed_ns = 0;
            member_table.own = slot;
            member_table.devices = 0;
            return 0;
        }
    }
    return fail(OUTCOME_REFUSED, "%s has its %d members already", path, MEMBER_SLOTS);
}

static void let_go(void) {
    if (member_table.table)
        (void)munmap(TAKE(member_table.table), sizeof *member_table.table);
    close_pointed(&member_table.fd);
    member_table.own = NULL;
}

int member_table_join(const char *name) {
    LOCK_SCOPE(&member_table.lock);
    if (member_table.own)
        return 0;
    char path[PATH_SIZE];
    path_of(name, path);
    int result = map_table(path);
    if (result == 0)
        result = take_slot(path);
    if (result < 0)
        let_go();
    else
        futex_move(&member_table.own->futex);
    return result;
}

void member_table_leave(void) {
    LOCK_SCOPE(&member_table.lock);
    if (!member_table.own)
        return;
    futex_move(NULL);
    member_table.table->departures++;
    member_table.own->member_state = MEMBER_AWAY;
    let_go();
}

void member_table_drop_in_child(void) {
    close_pointed(&member_table.fd);
}

struct slot *member_table_hold(void) {
    pthread_mutex_lock(&member_table.lock);
    return member_table.own;
}

void member_table_release(struct slot **own) {
    (void)own;
    pthread_mutex_unlock(&member_table.lock);
}

struct table *member_table_table(void) {
    return member_table.table;
}

bool member_table_is_alive(const struct slot *slot) {
    struct flock lock = lock_of(slot);
    return slot == member_table.own ||
           (fcntl(member_table.fd, F_GETLK, &lock) == 0 && lock.l_type != F_UNLCK);
}

/* A GPU that cannot be listed is taken for all of them. */
static uint64_t bits_of(CUdevice device) {
    uint64_t halves[2];
    if (!driver.cuDeviceGetUuid_v2 || driver.cuDeviceGetUuid_v2((CUuuid *)halves, device))
        return UINT64_MAX;
    uint64_t folded = MAX(halves[0] ^ halves[1], 1);
    for (size_t i = 0; i < MEMBER_TABLE_GPUS; i++) {
        uint64_t listed = 0;
        if (atomic_compare_exchange_strong(&member_table.table->gpus[i], &listed, folded) ||
            listed == folded)
            return 1ULL << i;
    }
    return UINT64_MAX;
}

void member_table_note_gpus(void) {
    for (uint64_t added; (added = context_devices & ~member_table.devices);) {
        CUdevice device = __builtin_ctzll(added);
        member_table.own->gpus |= bits_of(device);
        member_table.devices |= 1ULL << device;
    }
}
