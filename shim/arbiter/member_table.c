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
    struct seat *own;
    uint64_t devices; /* those that `own` has been told of */
} roster = {.lock = PTHREAD_MUTEX_INITIALIZER, .fd = -1};

static void path_of(const char *name, char ret_path[PATH_SIZE]) {
    size_t length = (size_t)snprintf(ret_path, PATH_SIZE, PATH_START "%u-", geteuid());
    for (; *name; name++)
        length += (size_t)snprintf(ret_path + length, PATH_SIZE - length,
                                   strchr(PLAIN, *name) ? "%c" : "%%%02x", (unsigned char)*name);
}

static int map_table(const char *path) {
    struct stat status;
    roster.fd = open(path, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);
    if (roster.fd < 0 || fstat(roster.fd, &status) < 0)
        return fail_errno(errno, "cannot open %s", path);
    if (!S_ISREG(status.st_mode) || status.st_uid != geteuid() || status.st_nlink != 1 ||
        status.st_mode & (S_IWGRP | S_IWOTH))
        return fail(OUTCOME_REFUSED, "%s is not this user's alone", path);
    int error = posix_fallocate(roster.fd, 0, sizeof *roster.table); /* or a store could fault */
    if (error)
        return fail_errno(error, "cannot make room for %s", path);
    void *table =
        mmap(NULL, sizeof *roster.table, PROT_READ | PROT_WRITE, MAP_SHARED, roster.fd, 0);
    if (table == MAP_FAILED)
        return fail_errno(errno, "cannot map %s", path);
    roster.table = table;
    (void)madvise(table, sizeof *roster.table, MADV_DONTFORK);
    return 0;
}

/* This kind of lock is not passed on to children, which may outlive the member. */
static struct flock lock_of(const struct seat *seat) {
    return (struct flock){.l_type = F_WRLCK, .l_start = seat - roster.table->seats, .l_len = 1};
}

/* A seat whose member has just died still tells the others that memory is on its way. */
static int take_seat(const char *path) {
    for (int pass = 0; pass < 2; pass++) {
        for (struct seat *seat = roster.table->seats; seat < roster.table->seats + ROSTER_SEATS;
             seat++) {
            struct flock lock = lock_of(seat);
            if ((pass == 0 && seat->stance != STANCE_AWAY) || fcntl(roster.fd, F_SETLK, &lock) < 0)
                continue;
            seat->stance = STANCE_AWAY;
            seat->plea = PLEA_NONE;
            seat->gpus = seat->expiry_ns = seat->missed_ns = 0;
            roster.own = seat;
            roster.devices = 0;
            return 0;
        }
    }
    return fail(OUTCOME_REFUSED, "%s has its %d members already", path, ROSTER_SEATS);
}

static void let_go(void) {
    if (roster.table)
        (void)munmap(TAKE(roster.table), sizeof *roster.table);
    close_pointed(&roster.fd);
    roster.own = NULL;
}

int roster_join(const char *name) {
    LOCK_SCOPE(&roster.lock);
    if (roster.own)
        return 0;
    char path[PATH_SIZE];
    path_of(name, path);
    int result = map_table(path);
    if (result == 0)
        result = take_seat(path);
    if (result < 0)
        let_go();
    else
        bell_move(&roster.own->bell);
    return result;
}

void roster_leave(void) {
    LOCK_SCOPE(&roster.lock);
    if (!roster.own)
        return;
    bell_move(NULL);
    roster.table->departures++;
    roster.own->stance = STANCE_AWAY;
    let_go();
}

void roster_drop_in_child(void) {
    close_pointed(&roster.fd);
}

struct seat *roster_hold(void) {
    pthread_mutex_lock(&roster.lock);
    return roster.own;
}

void roster_release(struct seat **own) {
    (void)own;
    pthread_mutex_unlock(&roster.lock);
}

struct table *roster_table(void) {
    return roster.table;
}

bool roster_is_alive(const struct seat *seat) {
    struct flock lock = lock_of(seat);
    return seat == roster.own || (fcntl(roster.fd, F_GETLK, &lock) == 0 && lock.l_type != F_UNLCK);
}

/* A GPU that cannot be listed is taken for all of them. */
static uint64_t bits_of(CUdevice device) {
    uint64_t halves[2];
    if (!driver.cuDeviceGetUuid_v2 || driver.cuDeviceGetUuid_v2((CUuuid *)halves, device))
        return UINT64_MAX;
    uint64_t folded = MAX(halves[0] ^ halves[1], 1);
    for (size_t i = 0; i < ROSTER_GPUS; i++) {
        uint64_t listed = 0;
        if (atomic_compare_exchange_strong(&roster.table->gpus[i], &listed, folded) ||
            listed == folded)
            return 1ULL << i;
    }
    return UINT64_MAX;
}

void roster_note_gpus(void) {
    for (uint64_t added; (added = context_devices & ~roster.devices);) {
        CUdevice device = __builtin_ctzll(added);
        roster.own->gpus |= bits_of(device);
        roster.devices |= 1ULL << device;
    }
}
