#include "tools/snapctl/base/mount_namespace.h"

#include <errno.h>
#include <sched.h>
#include <sys/mount.h>

#include "tools/snapctl/base/output.h"

int mount_proc(void) {
    return mount("proc", "/proc", "proc", MS_NOSUID | MS_NODEV | MS_NOEXEC, NULL);
}

int mount_own_proc(void) {
    if (unshare(CLONE_NEWNS) < 0 || mount(NULL, "/", NULL, MS_REC | MS_SLAVE, NULL) < 0 ||
        mount_proc() < 0)
        return fail_errno(errno, "cannot mount a /proc");
    return 0;
}

int enter_mount_namespace(int namespace) {
    if (unshare(CLONE_FS) < 0 || setns(namespace, CLONE_NEWNS) < 0)
        return fail_errno(errno, "cannot enter the program's mount namespace");
    return 0;
}
