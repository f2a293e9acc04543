#include "shim/arbiter/member_table.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/util.h"
#include "common/settings/parse_values.h"
#include "shim/core/idle_futex.h"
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
} pool = {.lock = PTHREAD_MUTEX_INITIALIZER, .fd = -1};

static void path_of(const char *name, char ret_path[PATH_SIZE]) {
    size_t length = (size_t)snprintf(ret_path, PATH_SIZE, PATH_START "%u-", geteuid());
    for (; *name; name++)
        length += (size_t)snprintf(ret_path + length, PATH_SIZE - length,
                                   strchr(PLAIN, *name) ? "%c" : "%%%02x", (unsigned char)*name);
}

static int map_table(const char *path) {
    struct stat status;
    pool.fd = open(path, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);
    if (pool.fd < 0 || fstat(pool.fd, &status) < 0)
        return fail_errno(errno, "cannot open %s", path);
    if (!S_ISREG(status.st_mode) || status.st_uid != geteuid() || status.st_nlink != 1 ||
        status.st_mode & (S_IWGRP | S_IWOTH))
        return fail(OUTCOME_REFUSED, "%s is not this user's alone", path);
    int error = posix_fallocate(pool.fd, 0, sizeof *pool.table); /* or a write could fault */
    if (error)
        return fail_errno(error, "cannot make room for %s", path);
    void *table = mmap(NULL, sizeof *pool.table, PROT_READ | PROT_WRITE, MAP_SHARED, pool.fd, 0);
    if (table == MAP_FAILED)
        return fail_errno(errno, "cannot map %s", path);
    pool.table = table;
    (void)madvise(table, sizeof *pool.table, MADV_DONTFORK);
    return 0;
}

/* This kind of lock is not passed on to children, which may outlive the member. */
static struct flock lock_of(const struct slot *slot) {
    return (struct flock){.l_type = F_WRLCK, .l_start = slot - pool.table->slots, .l_len = 1};
}

/* A slot whose member has just died still tells the others that memory is on its way. */
static int take_slot(const char *path) {
    for (int pass = 0; pass < 2; pass++) {
        for (struct slot *slot = pool.table->slots; slot < pool.table->slots + MEMBER_SLOTS;
             slot++) {
            struct flock lock = lock_of(slot);
            if ((pass == 0 && slot->state != MEMBER_AWAY) || fcntl(pool.fd, F_SETLK, &lock) < 0)
                continue;
            slot->state = MEMBER_AWAY;
            slot->evict_request = EVICT_NONE;
            slot->gpus = slot->expiry_ns = slot->found_dead_ns = 0;
            slot->job_gpus = slot->resume = 0;
            slot->has_turn = false;
            pool.own = slot;
            pool.devices = 0;
            return 0;
        }
    }
    return fail(OUTCOME_REFUSED, "%s has its %d members already", path, MEMBER_SLOTS);
}

static void close_table(void) {
    if (pool.table)
        (void)munmap(TAKE(pool.table), sizeof *pool.table);
    close_pointed(&pool.fd);
    pool.own = NULL;
}

int member_table_join(const char *name) {
    LOCK_SCOPE(&pool.lock);
    if (pool.own)
        return 0;
    char path[PATH_SIZE];
    path_of(name, path);
    int result = map_table(path);
    if (result == 0)
        result = take_slot(path);
    if (result < 0)
        close_table();
    else
        idle_futex_move(&pool.own->futex);
    return result;
}

void member_table_leave(void) {
    LOCK_SCOPE(&pool.lock);
    if (!pool.own)
        return;
    idle_futex_move(NULL);
    pool.table->departures++;
    pool.own->state = MEMBER_AWAY;
    close_table();
}

void member_table_drop_in_child(void) {
    close_pointed(&pool.fd);
}

struct slot *member_table_hold(void) {
    pthread_mutex_lock(&pool.lock);
    return pool.own;
}

void member_table_release(struct slot **own) {
    (void)own;
    pthread_mutex_unlock(&pool.lock);
}

struct table *member_table_get(void) {
    return pool.table;
}

bool member_table_is_alive(const struct slot *slot) {
    struct flock lock = lock_of(slot);
    return slot == pool.own || (fcntl(pool.fd, F_GETLK, &lock) == 0 && lock.l_type != F_UNLCK);
}

pid_t member_table_pid(const struct slot *slot) {
    struct flock lock = lock_of(slot);
    return fcntl(pool.fd, F_GETLK, &lock) == 0 && lock.l_type != F_UNLCK ? lock.l_pid : 0;
}

/* A GPU that cannot be listed is taken for all of them. */
static uint64_t bits_of(CUdevice device) {
    uint64_t halves[2];
    if (!driver.cuDeviceGetUuid_v2 || driver.cuDeviceGetUuid_v2((CUuuid *)halves, device))
        return UINT64_MAX;
    uint64_t folded = MAX(halves[0] ^ halves[1], 1);
    for (size_t i = 0; i < MEMBER_TABLE_GPUS; i++) {
        uint64_t listed = 0;
        if (atomic_compare_exchange_strong(&pool.table->gpus[i], &listed, folded) ||
            listed == folded)
            return 1ULL << i;
    }
    return UINT64_MAX;
}

void member_table_note_gpus(void) {
    for (uint64_t added; (added = context_devices & ~pool.devices);) {
        CUdevice device = __builtin_ctzll(added);
        pool.own->gpus |= bits_of(device);
        pool.devices |= 1ULL << device;
    }
}
