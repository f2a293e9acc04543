#include "shim/control/sqlite.h"

#include <sched.h>
#include <stdatomic.h>
#include <sys/stat.h>

#include "common/base/util.h"
#include "common/protocol/identity_swap.h"
#include "shim/core/dynamic_section.h"

#define FIND_VFS "sqlite3_vfs_find"
#define VERSION_WITH_SYSTEM_CALLS 3

/* The start of sqlite3_vfs, from sqlite3.h. */
struct vfs {
    int version, sizes[2];
    void *others[16];
    int (*set_system_call)(struct vfs *vfs, const char *name, void *function);
};

/* Those of every restore so far, since a copy can be dumped too. Unused pages cost nothing. */
static struct {
    int serial;
    struct identity_swap swap;
} swaps[16384];
static atomic_size_t swap_count;

void sqlite_on_signal(const siginfo_t *info) {
    static atomic_flag lock = ATOMIC_FLAG_INIT;
    union identity_swap_signal signal = {*info};
    while (atomic_flag_test_and_set(&lock))
        (void)sched_yield();
    size_t place = swap_count;
    while (place && swaps[place - 1].serial != info->si_errno)
        place--;
    if (!place && swap_count < COUNT_OF(swaps)) {
        swaps[swap_count].serial = info->si_errno;
        swaps[swap_count].swap = signal.swap;
        swap_count++;
    }
    atomic_flag_clear(&lock);
}

static int with_old_identity(int result, struct stat *status) {
    for (size_t i = swap_count; result == 0 && i > 0; i--)
        identity_swap_apply(&swaps[i - 1].swap, &status->st_dev, &status->st_ino);
    return result;
}

static int stat_as_before(const char *path, struct stat *status) {
    return with_old_identity(stat(path, status), status);
}

static int fstat_as_before(int fd, struct stat *status) {
    return with_old_identity(fstat(fd, status), status);
}

bool sqlite_needs_old_identities(const struct dl_phdr_info *library) {
    return swap_count && dynamic_function(library, FIND_VFS);
}

void sqlite_give_old_identities(const struct dl_phdr_info *library) {
    struct vfs *(*find)(const char *) = dynamic_function(library, FIND_VFS);
    struct vfs *vfs = sqlite_needs_old_identities(library) ? find("unix") : NULL;
    if (vfs && vfs->version >= VERSION_WITH_SYSTEM_CALLS) {
        (void)vfs->set_system_call(vfs, "stat", stat_as_before);
        (void)vfs->set_system_call(vfs, "fstat", fstat_as_before);
    }
}
