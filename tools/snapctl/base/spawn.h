/* Starts other processes. */
#pragma once

#include "common/base/failure.h"
#include "common/base/util.h"

#define SPAWN_FIRST_FD 3

struct spawn {
    const char *path;
    const char *const *words;
    int output;     /* its stdout and stderr */
    const int *fds; /* which it gets as SPAWN_FIRST_FD and on */
    size_t fd_count;
    pid_t beside;    /* unless 0, it starts in this process's PID namespace */
    bool as_an_init; /* it starts in a new PID namespace */
    bool inherits;   /* it has snapctl's session, environment and descriptors after all */
};

/* Accepts NULL. */
bool is_executable(const char *path);

/* The file that execvp() would run for a name with no slash, which the caller frees; or NULL. */
char *program_find(const char *name);

/* Starts a program in a session of its own, so that no signal for snapctl reaches it, and with
 * nothing of snapctl's environment or descriptors. Safe beside other threads. */
int spawn(const struct spawn *spawn, pid_t *ret_pid);

/* The same, to its end. Gives the start of its output, and its wait status, which is lost and
 * left as it was if SIGCHLD is ignored. */
int spawn_and_wait(struct spawn how, char ret_output[FAILURE_TEXT_MAX], int *status);

/* Runs this snapctl to its end. Fails as that does, with its last line. */
int spawn_snapctl(const char *const *words);

/* Forks a child that is killed when this thread ends, which posix_spawn() cannot arrange. Returns
 * as fork() does, or a negative errno. */
pid_t spawn_fork(void);
