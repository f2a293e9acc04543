#include "tools/snapctl/base/caller.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/capability.h>
#include <linux/filter.h>
#include <linux/magic.h>
#include <linux/seccomp.h>
#include <linux/securebits.h>
#include <mntent.h>
#include <poll.h>
#include <sched.h>
#include <stdatomic.h>
#include <sys/fsuid.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "tools/snapctl/base/mount_namespace.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/own_thread.h"
#include "tools/snapctl/base/procfs.h"

#ifndef MOUNT_ATTR_RDONLY /* glibc before 2.36 */
#include <linux/mount.h>
#endif

#ifndef CAP_CHECKPOINT_RESTORE /* Linux 5.9 */
#define CAP_CHECKPOINT_RESTORE 40
#endif

/* For mounts, and for connections that hold a port. */
#define WORKING_CAPABILITIES (1U << CAP_SYS_ADMIN | 1U << CAP_SYS_CHROOT | 1U << CAP_NET_ADMIN)

const struct caller *caller;

static int proc_fd = -1, their_mounts = -1, our_copy = -1;
static uint64_t capabilities, reading_capabilities;
static _Thread_local bool is_acting;
static _Thread_local uint64_t permitted, effective;

/* No symbolic link can name the working directory, so that is our way to /proc. */
int caller_adopt(const struct caller *adopted) {
    TRY(mount_own_proc());
    proc_fd = open("/proc", O_PATH | O_DIRECTORY | O_CLOEXEC);
    if (fchdir(proc_fd) < 0)
        return fail_errno(errno, "cannot enter /proc");
    caller = adopted;
    return 0;
}

/* In that order, since a process cannot come back from another user namespace. */
int open_trusted_namespace(pid_t pid, const char *kind, int *ret_fd) {
    *ret_fd = open(process_path(pid, "ns/%s", kind).text, O_RDONLY | O_CLOEXEC);
    if (*ret_fd < 0)
        return fail(OUTCOME_MISSING, "there is no process %d", pid);
    if (process_shares(pid, "ns/user"))
        return 0;
    return fail(OUTCOME_REFUSED,
                "process %d is in another user namespace, which the agent does not work in; use "
                "a container that is not rootless",
                pid);
}

static int enter(int mounts) {
    TRY(enter_mount_namespace(mounts));
    return fchdir(proc_fd) < 0 ? fail_errno(errno, "cannot enter /proc") : 0;
}

/* Its self/root would lead to the host's files, and CAP_NET_ADMIN could write its sys/net. */
static bool restrict_proc(const char *path) {
    struct mount_attr change = {.attr_set = MOUNT_ATTR_NOSYMFOLLOW | MOUNT_ATTR_RDONLY};
    struct statfs system;
    return statfs(path, &system) == 0 && system.f_type == PROC_SUPER_MAGIC &&
           syscall(SYS_mount_setattr, AT_FDCWD, path, AT_SYMLINK_NOFOLLOW | AT_RECURSIVE, &change,
                   sizeof change) == 0;
}

static int copy_mounts(void *unused) {
    (void)unused;
    TRY(enter(their_mounts));
    if (unshare(CLONE_NEWNS) < 0 || mount(NULL, "/", NULL, MS_REC | MS_SLAVE, NULL) < 0 ||
        (our_copy = open("thread-self/ns/mnt", O_RDONLY | O_CLOEXEC)) < 0)
        return fail_errno(errno, "cannot copy the caller's mount namespace");
    AUTO_FCLOSE FILE *mounts = fopen("thread-self/mounts", "re");
    if (!mounts || !restrict_proc("/proc"))
        return fail(OUTCOME_REFUSED, "the agent needs Linux 5.14, and a caller that has a /proc");
    for (const struct mntent *entry; (entry = getmntent(mounts));)
        if (strcmp(entry->mnt_type, "proc") == 0)
            (void)restrict_proc(entry->mnt_dir); /* unless another covers it */
    return 0;
}

int caller_use_mounts_of(pid_t pid, bool inspects) {
    if (!caller)
        return 0;
    close_pointed(&their_mounts);
    close_pointed(&our_copy);
    TRY(open_trusted_namespace(pid, "mnt", &their_mounts));
    if (readlink(process_path(pid, "root").text, (char[2]){0}, 2) != 1)
        return fail(OUTCOME_REFUSED,
                    "process %d is under chroot, which the agent cannot keep it to; give it a "
                    "container in place of that",
                    pid);
    /* Either lets it follow a link in map_files, and an old container runtime lacks the first. */
    int for_mappings = prctl(PR_CAPBSET_READ, CAP_CHECKPOINT_RESTORE) == 1 ? CAP_CHECKPOINT_RESTORE
                                                                           : CAP_SYS_ADMIN;
    reading_capabilities = inspects ? 1ULL << for_mappings : 0;
    capabilities =
        WORKING_CAPABILITIES | reading_capabilities | (inspects ? 1U << CAP_SYS_PTRACE : 0);
    return run_on_own_thread(copy_mounts, NULL);
}

int caller_mount_namespace(void) {
    return their_mounts;
}

int caller_check_alive(const struct caller *whom) {
    if (whom->handle >= 0 && poll(&(struct pollfd){whom->handle, POLLIN, 0}, 1, 0) == 0)
        return 0;
    return fail(OUTCOME_REFUSED, "the process that connected to the agent has ended");
}

static bool set_effective(uint64_t wanted) {
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3] = {
        {(uint32_t)wanted, (uint32_t)permitted, 0},
        {(uint32_t)(wanted >> 32), (uint32_t)(permitted >> 32), 0}};
    effective = wanted;
    return syscall(SYS_capset, &header, sets) == 0;
}

/* glibc's wrappers would change every thread. The saved ids stay root's, for WITH_OWN_FILES. */
static bool take_credentials(uint64_t kept) {
    const struct credentials *its = &caller->credentials;
    permitted = kept;
    return prctl(PR_SET_SECUREBITS, SECBIT_NO_SETUID_FIXUP) == 0 &&
           syscall(SYS_setgroups, its->group_count, its->groups) == 0 &&
           syscall(SYS_setresgid, its->gid, its->gid, 0) == 0 &&
           syscall(SYS_setresuid, its->uid, its->uid, 0) == 0 && set_effective(kept);
}

/* glibc loads modules unasked, and here they would be the caller's. */
static bool forbid_new_code(void) {
    struct sock_filter program[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_execve, 4, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_execveat, 3, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_mmap, 0, 3),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[2])),
        BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, PROT_EXEC, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
           prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER,
                 &(struct sock_fprog){COUNT_OF(program), program}) == 0;
}

struct act {
    int (*work)(void *context);
    void *context;
    bool is_alone;
};

static int act(void *argument) {
    const struct act *wanted = argument;
    if (!wanted->is_alone)
        TRY(enter(our_copy));
    /* A control group's file judges by the namespace that it was opened in. */
    if (setns(caller->cgroup_namespace, CLONE_NEWCGROUP) < 0 ||
        !take_credentials(wanted->is_alone ? 0 : capabilities) || !forbid_new_code())
        return fail_errno(errno, "cannot take the caller's rights");
    is_acting = true;
    return wanted->work(wanted->context);
}

int as_caller(int (*work)(void *context), void *context) {
    return caller ? run_on_own_thread(act, &(struct act){work, context, false}) : work(context);
}

int as_caller_alone(int (*work)(void *context), void *context) {
    return run_on_own_thread(act, &(struct act){work, context, true});
}

struct opening {
    const char *path;
    int flags, fd;
};

static int open_path(void *context) {
    ONLY_READING;
    struct opening *opening = context;
    opening->fd = open(opening->path, opening->flags | O_RDONLY | O_CLOEXEC);
    return 0;
}

int open_as_caller(const char *path, int flags) {
    struct opening opening = {path, flags, -1};
    (void)(is_acting ? open_path(&opening) : as_caller(open_path, &opening));
    return opening.fd;
}

bool is_as_caller(void) {
    return is_acting;
}

bool own_files_begin(void) {
    if (!is_acting)
        return false;
    (void)setfsgid(0);
    return setfsuid(0) != 0;
}

void own_files_end(const bool *began) {
    if (*began) {
        (void)setfsgid(caller->credentials.gid);
        (void)setfsuid(caller->credentials.uid);
    }
}

uint64_t only_reading_begin(void) {
    uint64_t before = effective;
    if (is_acting && !set_effective(before & reading_capabilities))
        abort();
    return before;
}

void only_reading_end(const uint64_t *before) {
    if (is_acting)
        (void)set_effective(*before);
}

static atomic_int shortage;

void caller_note_failure(bool has_failed) {
    if (caller && has_failed && (errno == EMFILE || errno == ENFILE || errno == ENOMEM))
        shortage = errno;
}

int caller_check_no_shortage(void) {
    return shortage ? fail_errno(shortage, "the agent cannot check the program") : 0;
}

bool caller_must_not_read(int fd) {
    struct statfs system;
    return caller && (fstatfs(fd, &system) < 0 || system.f_type == PROC_SUPER_MAGIC);
}

void label_read(pid_t pid, char ret_label[LABEL_BYTES]) {
    AUTO_FREE char *line = process_find_line(pid, "attr/current", "");
    const char *text = line ?: "", *mode = strstr(text, " (");
    (void)snprintf(ret_label, LABEL_BYTES, "%.*s",
                   (int)(mode ? (size_t)(mode - text) : strcspn(text, "\n")), text);
}
