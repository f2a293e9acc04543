/* Starts a helper in a session of its own, so that no signal for snapctl reaches it, and with
 * nothing of snapctl's environment or descriptors. Safe beside other threads. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

#define SPAWN_FIRST_FD 3

struct spawn {
    const char *path;
    const char *const *words;
    int output;     /* its stdout and stderr */
    const int *fds; /* which it gets as SPAWN_FIRST_FD and on */
    size_t fd_count;
    pid_t beside;    /* unless 0, it starts in this process's PID namespace */
    bool as_an_init; /* it starts in new PID and mount namespaces */
};

int spawn(const struct spawn *spawn, pid_t *ret_pid);
