#include "shim/control/sqlite.h"

#include <sys/stat.h>

#include "common/base/util.h"
#include "common/protocol/identity_swap.h"
#include "shim/core/dynamic_section.h"
#include "shim/core/notices.h"

#define FIND_VFS "sqlite3_vfs_find"
#define VERSION_WITH_SYSTEM_CALLS 3

/* The start of sqlite3_vfs, from sqlite3.h. */
struct vfs {
    int version, sizes[2];
    void *others[16];
    int (*set_system_call)(struct vfs *vfs, const char *name, void *function);
};

static struct notices swaps;

void sqlite_on_signal(const siginfo_t *info) {
    union identity_swap_signal signal = {*info};
    notices_add(&swaps, info->si_errno, &signal.swap, sizeof signal.swap);
}

static int with_old_identity(int result, struct stat *status) {
    for (size_t i = swaps.count; result == 0 && i > 0; i--)
        identity_swap_apply((void *)swaps.items[i - 1].content, &status->st_dev, &status->st_ino);
    return result;
}

static int stat_as_before(const char *path, struct stat *status) {
    return with_old_identity(stat(path, status), status);
}

static int fstat_as_before(int fd, struct stat *status) {
    return with_old_identity(fstat(fd, status), status);
}

bool sqlite_needs_old_identities(const struct dl_phdr_info *library) {
    return swaps.count && dynamic_function(library, FIND_VFS);
}

void sqlite_give_old_identities(const struct dl_phdr_info *library) {
    struct vfs *(*find)(const char *) = dynamic_function(library, FIND_VFS);
    struct vfs *vfs = sqlite_needs_old_identities(library) ? find("unix") : NULL;
    if (vfs && vfs->version >= VERSION_WITH_SYSTEM_CALLS) {
        (void)vfs->set_system_call(vfs, "stat", stat_as_before);
        (void)vfs->set_system_call(vfs, "fstat", fstat_as_before);
    }
}
