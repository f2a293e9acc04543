/* Finds processes in /proc, and the sockets of those that run under the library. */
#pragma once

#include "common/base/util.h"
#include "tools/snapctl/base/text.h"

#define AUTO_FCLOSE CLEANUP(fclose_pointed)

void fclose_pointed(FILE **file);

struct process {
    pid_t pid, parent;
    pid_t inner_pid; /* as it knows itself */
    bool nested;     /* in a PID namespace below ours */
    char state;      /* the letter that ps shows */
    uid_t uid;
    gid_t gid;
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

/* The way to /proc. In an agent's worker it is a relative one: see caller.h. */
const char *proc_folder(void);

/* The link there to one of our own descriptors. */
struct short_text descriptor_path(int fd);

/* The path of one of its files in /proc. Used in place, like size_text(). */
struct process_path {
    char text[PATH_MAX + 1]; /* so that one which is cut short is too long to open */
};
__attribute__((format(printf, 2, 3))) struct process_path process_path(pid_t pid,
                                                                       const char *format, ...);

/* A text file, which the caller frees. Empty if it cannot be read. */
char *read_text_file(const char *path);

/* That file, or NULL. */
FILE *process_open(pid_t pid, const char *name);

/* The first line of that file with the text in it, which the caller frees; or NULL. */
char *process_find_line(pid_t pid, const char *name, const char *text);

/* A variable's value when it started, which the caller frees; or NULL. */
char *process_variable(pid_t pid, const char *name);

#define STAT_FLAGS 9
#define STAT_START_TIME 22

/* A number in its "stat", by its place as the manual counts, from 3 on. */
uint64_t process_stat_field(pid_t pid, int place);

/* When it started, as realtime_ns() would have given it. */
uint64_t process_start_ns(pid_t pid);

/* Those of its main thread, oldest first and then 0, in an array that the caller frees. */
pid_t *process_children(pid_t pid);

/* The inode of such as its "pid" namespace; 0 without the right to trace the process. */
uint64_t process_namespace(pid_t pid, const char *kind);

bool is_same_file(const char *first, const char *second);

/* Whether the link of that name in its folder in /proc leads to the same file as ours. */
bool process_shares(pid_t pid, const char *name);

/* The name of its executable file, which a process's title does not change. The caller frees it. */
char *process_program_name(pid_t pid);

/* Whether it runs this program, or another build of it, as from before an upgrade. */
bool process_is_snapctl(pid_t pid);

/* For a command that may hold very many. */
void descriptors_raise_limit(void);

/* Its command line, which the caller frees. */
char *process_command(pid_t pid);

/* Does the work in its network namespace. Both this and the work return 0 or a negative errno. */
int process_run_in_network(pid_t pid, int (*work)(void *context), void *context);

/* In its network namespace, where CRIU looks for a process's sockets. */
int process_make_socket_pair(pid_t pid, int ret_ends[2]);

/* Connects to its control socket. *ret_fd is -1 if it has none. */
int process_connect(const struct process *process, uint64_t timeout_ms, int *ret_fd);
