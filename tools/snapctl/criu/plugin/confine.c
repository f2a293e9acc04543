#include "tools/snapctl/criu/plugin/confine.h"

#include <fcntl.h>
#include <grp.h>
#include <linux/capability.h>
#include <linux/securebits.h>
#include <sched.h>
#include <sys/fsuid.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#define NOBODY 65534

/* What a restore cannot do without. None of them overrides a file's permissions, a limit, or the
 * rules for ports, raw sockets and priorities, so the kernel holds CRIU to the caller's. */
#define RESTORING_CAPABILITIES                                                                     \
    (1U << CAP_SYS_ADMIN | 1U << CAP_SYS_PTRACE | 1U << CAP_NET_ADMIN | 1U << CAP_SYS_TIME |       \
     1U << CAP_SYS_CHROOT | 1U << CAP_SETUID | 1U << CAP_SETGID | 1U << CAP_SETPCAP)

/* The effective user, since CRIU resets the one for files to that. The real one stays root, so that
 * the caller cannot signal CRIU itself, and the saved one, so that it can trace nothing. It must be
 * dumpable to open its own files in /proc. */
static bool take_credentials(const struct credentials *its) {
    /* The change from this group is what makes a process undumpable in time: see finish_copy.c. */
    gid_t nobody = NOBODY - (its->gid == NOBODY);
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3] = {
        {RESTORING_CAPABILITIES, RESTORING_CAPABILITIES, 0}};
    return prctl(PR_SET_SECUREBITS, SECBIT_NO_SETUID_FIXUP | SECBIT_NOROOT) == 0 &&
           setgroups(its->group_count, its->groups) == 0 && setresgid(its->gid, nobody, 0) == 0 &&
           setfsgid(its->gid) >= 0 && (gid_t)setfsgid(its->gid) == its->gid &&
           setresuid(0, its->uid, 0) == 0 && syscall(SYS_capset, &header, sets) == 0 &&
           prctl(PR_SET_DUMPABLE, 1) == 0;
}

/* CRIU finds the programs that it runs through PATH, and here they would be the caller's. */
static bool enter_mounts(void) {
    int folder = open(".", O_PATH | O_CLOEXEC);
    return setenv("PATH", "/proc/none", 1) == 0 && setns(CONFINEMENT_MOUNTS_FD, CLONE_NEWNS) == 0 &&
           fchdir(folder) == 0 && close(folder) == 0;
}

struct confinement confinement;

static int proc = -1; /* a copy that is pid 1 has another mounted over it */

void proc_keep(void) {
    proc = open("/proc", O_PATH | O_CLOEXEC);
}

int confine(void) {
    if (!getenv(CONFINED_VARIABLE))
        return 0;
    if (pread(CONFINEMENT_FD, &confinement, sizeof confinement, 0) != sizeof confinement ||
        !enter_mounts() || (confinement.restores && !take_credentials(&confinement.credentials)))
        return -1;
    confinement.is_applied = true;
    if (pwrite(CONFINEMENT_FD, &confinement, sizeof confinement, 0) != sizeof confinement)
        return -1;
    for (int fd = CONFINEMENT_FD; fd <= CONFINEMENT_CGROUPS_FD; fd++)
        (void)close(fd);
    return 0;
}

int proc_open(pid_t thread, const char *name) {
    char path[32];
    (void)snprintf(path, sizeof path, "%d/%s", thread, name);
    return openat(proc, path, O_RDONLY | O_CLOEXEC);
}

char *status_line(pid_t thread, const char *start) {
    char *line = NULL;
    FILE *file = fdopen(proc_open(thread, "status"), "r");
    bool found = false;
    for (size_t capacity = 0; file && !found && getline(&line, &capacity, file) > 0;)
        found = strncmp(line, start, strlen(start)) == 0;
    if (file)
        (void)fclose(file);
    if (!found)
        free(TAKE(line));
    return line;
}
