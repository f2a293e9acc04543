#include "common/pool/member_table.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/util.h"
#include "common/gpu/driver.h"
#include "common/pool/idle_futex.h"
#include "common/settings/parse_values.h"

#define PATH_START "/dev/shm/gpusnap-pool1-" /* the digit is the version of the table's layout */
#define PATH_SIZE (sizeof PATH_START + 16 + 3 * (size_t)POOL_NAME_SIZE)
#define PLAIN "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-"

static struct {
    pthread_mutex_t lock;
    int fd;
    struct table *table;
    struct slot *own;
    const struct member_program *program;
    uint64_t devices; /* those that `own` has been told of */
} pool = {.lock = PTHREAD_MUTEX_INITIALIZER, .fd = -1};

static void path_of(const char *name, char ret_path[PATH_SIZE]) {
    size_t length = (size_t)snprintf(ret_path, PATH_SIZE, PATH_START "%u-", geteuid());
    for (; *name; name++)
        length += (size_t)snprintf(ret_path + length, PATH_SIZE - length,
                                   strchr(PLAIN, *name) ? "%c" : "%%%02x", (unsigned char)*name);
}

static int open_file(const char *path) {
    struct stat status;
    pool.fd = open(path, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);
    if (pool.fd < 0 || fstat(pool.fd, &status) < 0)
        return fail_errno(errno, "cannot open %s", path);
    if (!S_ISREG(status.st_mode) || status.st_uid != geteuid() || status.st_nlink != 1 ||
        status.st_mode & (S_IWGRP | S_IWOTH))
        return fail(OUTCOME_REFUSED, "%s is not this user's alone", path);
    return 0;
}

static int map_table(const char *path) {
    int error = posix_fallocate(pool.fd, 0, sizeof *pool.table); /* or a write could fault */
    if (error)
        return fail_errno(error, "cannot make room for %s", path);
    void *table = mmap(NULL, sizeof *pool.table, PROT_READ | PROT_WRITE, MAP_SHARED, pool.fd, 0);
    if (table == MAP_FAILED)
        return fail_errno(errno, "cannot map %s", path);
    pool.table = table;
    return 0;
}

/* This kind of lock is not passed on to children, which may outlive the member. */
static struct flock lock_of(const struct slot *slot) {
    return (struct flock){.l_type = F_WRLCK, .l_start = slot - pool.table->slots, .l_len = 1};
}

/* Asking in this way finds the process's own locks too. Its pid is 0 outside our PID namespace. */
static bool is_locked(const struct slot *slot, pid_t *ret_pid) {
    struct flock lock = lock_of(slot);
    bool is_found = fcntl(pool.fd, F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
    *ret_pid = is_found ? lock.l_pid : 0;
    return is_found;
}

/* A slot whose member has just died still tells the others that memory is on its way. */
int member_table_take_slot(struct slot **ret_slot) {
    for (int pass = 0; pass < 2; pass++) {
        for (struct slot *slot = pool.table->slots; slot < pool.table->slots + MEMBER_SLOTS;
             slot++) {
            struct flock lock = lock_of(slot);
            if ((pass == 0 && slot->state != MEMBER_AWAY) || is_locked(slot, &(pid_t){0}) ||
                fcntl(pool.fd, F_SETLK, &lock) < 0)
                continue;
            slot->state = MEMBER_AWAY;
            slot->evict_request = EVICT_NONE;
            slot->gpus = slot->expiry_ns = slot->found_dead_ns = 0;
            slot->job_gpus = slot->resume = 0;
            slot->has_turn = false;
            slot->is_for_another = !pool.program;
            *ret_slot = slot;
            return 0;
        }
    }
    return fail(OUTCOME_REFUSED, "the pool has its %d members already", MEMBER_SLOTS);
}

static void close_table(void) {
    if (pool.table)
        (void)munmap(TAKE(pool.table), sizeof *pool.table);
    close_pointed(&pool.fd);
    pool.own = NULL;
}

int member_table_join(const char *name, const struct member_program *program) {
    LOCK_SCOPE(&pool.lock);
    if (pool.own)
        return 0;
    char path[PATH_SIZE];
    path_of(name, path);
    pool.program = program;
    pool.devices = 0;
    int result = open_file(path);
    if (result == 0)
        result = map_table(path);
    if (result == 0)
        result = member_table_take_slot(&pool.own);
    if (result < 0) {
        close_table();
        return result;
    }
    (void)madvise(pool.table, sizeof *pool.table, MADV_DONTFORK);
    idle_futex_move(&pool.own->futex);
    return 0;
}

int member_table_open_for_others(const char *name, int *ret_fd) {
    char path[PATH_SIZE];
    path_of(name, path);
    if (*name)
        TRY(open_file(path));
    else
        pool.fd = memfd_create("gpusnap-pool", MFD_CLOEXEC);
    *ret_fd = pool.fd;
    return map_table(path);
}

void member_table_free_slot(struct slot *slot) {
    struct flock lock = lock_of(slot);
    lock.l_type = F_UNLCK;
    slot->found_dead_ns = realtime_ns();
    (void)fcntl(pool.fd, F_SETLK, &lock);
}

void member_table_act_for(struct slot *slot) {
    pool.own = slot;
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

const struct member_program *member_table_program(void) {
    return pool.program;
}

bool member_table_is_alive(const struct slot *slot) {
    return slot == pool.own || is_locked(slot, &(pid_t){0});
}

void member_table_signal(struct slot *slot) {
    if (slot->is_for_another) /* serve watches the file, with inotify */
        (void)futimens(pool.fd, NULL);
    else
        idle_futex_signal_at(&slot->futex);
}

pid_t member_table_pid(const struct slot *slot) {
    pid_t pid;
    (void)is_locked(slot, &pid);
    return pid;
}

/* A GPU that cannot be listed is taken for all of them. */
uint64_t member_table_gpu_bits(int device) {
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
    for (uint64_t added; pool.program && (added = *pool.program->devices & ~pool.devices);) {
        CUdevice device = __builtin_ctzll(added);
        pool.own->gpus |= member_table_gpu_bits(device);
        pool.devices |= 1ULL << device;
    }
}
