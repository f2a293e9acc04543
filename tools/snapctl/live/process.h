/* Finds processes in /proc, and the sockets of those that run under the library. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

struct process {
    pid_t pid, parent;
    pid_t inner_pid; /* as it knows itself */
    bool nested;     /* in a PID namespace below ours */
    char state;      /* the letter that ps shows */
    uid_t uid;
};

/* Sorted by pid. */
struct process_list {
    struct process *items;
    size_t count;
};

int process_read(pid_t pid, struct process *ret_process);

int process_list_read(struct process_list *ret_list);
void process_list_free(struct process_list *list);

/* Whether the process is `ancestor`, or one of its descendants. */
bool process_is_under(const struct process_list *list, const struct process *process,
                      pid_t ancestor);

/* Whether it is another user's, and we are not root. */
bool process_is_foreign(const struct process *process);

/* Its command line, which the caller frees. */
char *process_command(pid_t pid);

/* Connects to its control socket. *ret_fd is -1 if it has none. */
int process_connect(const struct process *process, uint64_t timeout_ms, int *ret_fd);
