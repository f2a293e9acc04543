/* Who is at the other end of a connection, by the kernel's word, and what it is confined to. */
#pragma once

#include <sched.h>

#include "tools/snapctl/base/caller.h"

enum peer_namespace {
    PEER_PID_NAMESPACE,
    PEER_NETWORK_NAMESPACE,
    PEER_IPC_NAMESPACE,
    PEER_UTS_NAMESPACE,
    PEER_NAMESPACE_COUNT,
};

/* A worker has one, which lasts until it exits. */
struct peer {
    pid_t pid; /* as the agent sees it */
    struct caller caller;
    int namespaces[PEER_NAMESPACE_COUNT];
    char *cgroups; /* as /proc/PID/cgroup has them */
    cpu_set_t cpus[8];
    char *login; /* as /proc/PID/loginuid has it */
    int nice;
    bool is_idle; /* under SCHED_IDLE, which it may not be able to leave */
    char oom_score[16];
};

/* Of a line of those, which reads "NUMBER:CONTROLLERS:PATH" and is changed. The caller frees it. */
char *cgroup_folder(char *line);

/* Fills in all but the streams and the filters. Refuses root, and another user namespace. */
int peer_identify(int connection, struct peer *peer);

/* Refuses unless it still lives, and the pidfd that it has sent is of itself. All that has been
 * read by its pid was then about it. */
int peer_confirm(const struct peer *peer, int sent_handle);

/* Stops it for a moment, to read its filters. Refuses it if it is under Landlock. */
int peer_read_sandbox(struct peer *peer);

/* As fork(), but the child is in its PID namespace. */
pid_t peer_fork_beside(const struct peer *peer);

/* For that child: takes its control groups, login, priorities, and namespaces but for the mounts.
 */
int peer_join(const struct peer *peer);
