/* Whom an agent's worker acts for. The worker is root and has the host's files, so that it can use
 * the store, the driver and CRIU. It goes to any path that the caller may have chosen only through
 * as_caller(). Elsewhere there is no caller, and all of this does nothing. */
#pragma once

#include <jansson.h>
#include <limits.h>
#include <sys/resource.h>

#include "common/base/util.h"

#define CALLER_GROUPS_MAX 1024
#define LABEL_BYTES 256

/* It has no pointers, since CRIU's plugin gets it too. */
struct credentials {
    pid_t pid; /* set only where each process has its own */
    uid_t uid;
    gid_t gid, groups[CALLER_GROUPS_MAX];
    size_t group_count;
    uint64_t bounding_set;
    struct rlimit limits[RLIM_NLIMITS];
};

struct caller {
    pid_t pid;  /* as it knows itself, and so as the worker does */
    int handle; /* its pidfd */
    struct credentials credentials;
    char label[LABEL_BYTES], own_label[LABEL_BYTES]; /* from AppArmor or SELinux: its, and ours */
    json_t *filters; /* its seccomp filters, as an array of strings of bytes */
    int cgroup_namespace;
    int streams[3];
    char images[PATH_MAX], turn[PATH_MAX]; /* its owner's, in place of the host's */
    int (*check_quota)(void);
};

/* NULL except in a worker. */
extern const struct caller *caller;

/* From now on this process acts for them. It must be in their PID namespace, with one thread. */
int caller_adopt(const struct caller *adopted);

/* Opens a namespace of a process that is in our user namespace, and so cannot have made it. */
int open_trusted_namespace(pid_t pid, const char *kind, int *ret_fd);

/* Makes the mounts of that process those that as_caller() sees. With `inspects`, the work may also
 * look into processes, and so must write nothing. */
int caller_use_mounts_of(pid_t pid, bool inspects);

/* The namespace of the process that was last given to that. */
int caller_mount_namespace(void);

/* Fails if it has ended. Otherwise, all that has been read by its pid was about it. */
int caller_check_alive(const struct caller *whom);

/* Does the work on a thread that has the caller's user, groups and mounts, and no capability that
 * overrides a file's permissions. It can run no program and load no library. No link in /proc
 * leads anywhere from there, but for the paths that process_path() and descriptor_path() give. */
int as_caller(int (*work)(void *context), void *context);

/* The same with no capability at all, to ask the kernel what the caller may do. */
int as_caller_alone(int (*work)(void *context), void *context);

/* Opens it as such work would that is ONLY_READING. A link in /proc leads wherever its process
 * wants, and some files there judge by who reads, so root must look at what it has got. */
int open_as_caller(const char *path, int flags);

/* Whether this thread is doing such work. */
bool is_as_caller(void);

/* Until the end of the block, such a thread may write the store and CRIU's image. It must use no
 * path of the caller's meanwhile. */
#define WITH_OWN_FILES CLEANUP(own_files_end) __attribute__((unused)) bool own_ = own_files_begin()

bool own_files_begin(void);
void own_files_end(const bool *began);

/* Until the end of the block, such a thread and those that it starts read no more of a file than
 * the caller could. Some in /proc and /sys show more to the capabilities that it otherwise has. */
#define ONLY_READING                                                                               \
    CLEANUP(only_reading_end) __attribute__((unused)) uint64_t reading_ = only_reading_begin()

uint64_t only_reading_begin(void);
void only_reading_end(const uint64_t *before);

/* Those who read /proc take a failure for "nothing there", and the caller can bring one about, as
 * with `ulimit -n`. So they note it, with errno, and a guard passes only if none was for want of
 * descriptors or memory. */
void caller_note_failure(bool has_failed);
int caller_check_no_shortage(void);

/* Whether a worker must keep it out of a dump. The kernel shows each thread its own process in
 * /proc, whatever its user. */
bool caller_must_not_read(int fd);

/* A process's label without its mode, or "". */
void label_read(pid_t pid, char ret_label[LABEL_BYTES]);
