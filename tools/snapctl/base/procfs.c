#include "tools/snapctl/base/procfs.h"

#include <errno.h>
#include <sched.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/time.h>
#include <unistd.h>

#include "common/protocol/protocol.h"
#include "tools/snapctl/base/caller.h"
#include "tools/snapctl/base/folder_listing.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/own_thread.h"

#define COMMAND_MAX 4096

void fclose_pointed(FILE **file) {
    if (*file)
        (void)fclose(*file);
}

const char *proc_folder(void) {
    return caller ? "." : "/proc";
}

struct process_path process_path(pid_t pid, const char *format, ...) {
    AUTO_FREE char *name = TEXT_OF_ARGUMENTS(format);
    struct process_path path;
    if (is_as_caller() && text_starts_with(name, "root")) /* whose mounts this thread has */
        (void)snprintf(path.text, sizeof path.text, "/.%s", name + strlen("root"));
    else
        (void)snprintf(path.text, sizeof path.text, "%s/%d/%s", proc_folder(), pid, name);
    return path;
}

struct short_text descriptor_path(int fd) {
    return short_text("%s/self/fd/%d", proc_folder(), fd);
}

FILE *process_open(pid_t pid, const char *name) {
    FILE *file = fopen(process_path(pid, "%s", name).text, "re");
    caller_note_failure(!file);
    return file;
}

static void read_status_field(const char *key, char *value, struct process *process) {
    if (strcmp(key, "State") == 0) {
        process->state = value[strspn(value, " \t")];
    } else if (strcmp(key, "PPid") == 0) {
        process->parent = (pid_t)strtol(value, NULL, 10);
    } else if (strcmp(key, "Uid") == 0) {
        (void)strtoul(value, &value, 10); /* the real one; the effective one follows */
        process->uid = (uid_t)strtoul(value, NULL, 10);
    } else if (strcmp(key, "Gid") == 0) {
        (void)strtoul(value, &value, 10);
        process->gid = (gid_t)strtoul(value, NULL, 10);
    } else if (strcmp(key, "NSpid") == 0) {
        const char *last = strrchr(value, '\t');
        process->nested = last && last != value;
        process->inner_pid = (pid_t)strtol(last ? last : value, NULL, 10);
    }
}

int process_read(pid_t pid, struct process *ret_process) {
    AUTO_FCLOSE FILE *file = process_open(pid, "status");
    if (!file)
        return fail(OUTCOME_MISSING,
                    "there is no process %d; `snapctl ps` lists those under gpusnap", pid);
    *ret_process = (struct process){.pid = pid, .inner_pid = pid};
    AUTO_FREE char *line = NULL;
    for (size_t capacity = 0; getline(&line, &capacity, file) > 0;) {
        char *value = line;
        const char *key = strsep(&value, ":");
        if (value)
            read_status_field(key, value, ret_process);
    }
    return 0;
}

static int compare_pids(const void *a, const void *b) {
    return ((const struct process *)a)->pid - ((const struct process *)b)->pid;
}

int process_list_read(struct process_list *ret_list) {
    AUTO_LISTING struct listing proc = listing_read(AT_FDCWD, proc_folder());
    if (proc.count < 0)
        return fail_errno(-proc.count, "cannot list the processes in /proc");

    struct process_list list = {.items = allocate((size_t)proc.count, sizeof *list.items)};
    for (int i = 0; i < proc.count; i++) {
        pid_t pid = (pid_t)strtol(proc.entries[i]->d_name, NULL, 10);
        if (pid > 0 && process_read(pid, &list.items[list.count]) == 0)
            list.count++;
    }
    *ret_list = list; /* in the listing's order, which is by pid */
    return 0;
}

void process_list_free(struct process_list *list) {
    free(list->items);
}

bool process_is_under(const struct process_list *list, const struct process *process,
                      pid_t ancestor) {
    /* The list was not read in one instant, so reused pids could form a loop. */
    for (size_t steps = 0; process && steps < list->count; steps++) {
        if (process->pid == ancestor)
            return true;
        struct process parent = {.pid = process->parent};
        process = bsearch(&parent, list->items, list->count, sizeof parent, compare_pids);
    }
    return false;
}

bool process_is_foreign(const struct process *process) {
    return geteuid() != 0 && process->uid != geteuid();
}

char *process_find_line(pid_t pid, const char *name, const char *text) {
    AUTO_FCLOSE FILE *file = process_open(pid, name);
    AUTO_FREE char *line = NULL;
    for (size_t capacity = 0; file && getline(&line, &capacity, file) > 0;)
        if (strstr(line, text))
            return TAKE(line);
    return NULL;
}

pid_t *process_children(pid_t pid) {
    AUTO_FREE char *line = process_find_line(pid, short_text("task/%d/children", pid).text, " ");
    pid_t *children = allocate(line ? strlen(line) : 1, sizeof *children);
    char *rest = line;
    for (pid_t *next = children; rest && (*next = (pid_t)strtol(rest, &rest, 10));)
        next++;
    return children;
}

bool is_same_file(const char *first, const char *second) {
    struct stat a, b;
    return stat(first, &a) == 0 && stat(second, &b) == 0 && a.st_dev == b.st_dev &&
           a.st_ino == b.st_ino;
}

bool process_shares(pid_t pid, const char *name) {
    AUTO_FREE char *ours = text_format("%s/self/%s", proc_folder(), name);
    return is_same_file(process_path(pid, "%s", name).text, ours);
}

char *process_variable(pid_t pid, const char *name) {
    AUTO_FCLOSE FILE *file = process_open(pid, "environ");
    AUTO_FREE char *entry = NULL;
    for (size_t capacity = 0; file && getdelim(&entry, &capacity, '\0', file) > 0;)
        if (text_starts_with(entry, name) && entry[strlen(name)] == '=')
            return must(strdup(entry + strlen(name) + 1));
    return NULL;
}

/* The second field is a name, which may hold anything. */
uint64_t process_stat_field(pid_t pid, int place) {
    AUTO_FREE char *line = process_find_line(pid, "stat", ") ");
    const char *field = line ? strrchr(line, ')') : NULL;
    for (int number = 2; field && number < place; number++)
        field = strchr(field + 1, ' ');
    return field ? strtoull(field, NULL, 10) : 0;
}

uint64_t process_start_ns(pid_t pid) {
    struct timespec up;
    (void)clock_gettime(CLOCK_BOOTTIME, &up);
    uint64_t boot_ns = realtime_ns() - (uint64_t)up.tv_sec * NS_PER_S - (uint64_t)up.tv_nsec;
    return boot_ns +
           process_stat_field(pid, STAT_START_TIME) * (NS_PER_S / (uint64_t)sysconf(_SC_CLK_TCK));
}

char *process_program_name(pid_t pid) {
    char path[PATH_MAX] = "";
    (void)!readlink(process_path(pid, "exe").text, path, sizeof path - 1);
    const char *name = basename(path), *last = strrchr(name, ' ');
    bool is_deleted = last && strcmp(last, " (deleted)") == 0;
    return must(strndup(name, is_deleted ? (size_t)(last - name) : strlen(name)));
}

bool process_is_snapctl(pid_t pid) {
    AUTO_FREE char *name = process_program_name(pid);
    return process_shares(pid, "exe") || strcmp(name, "snapctl") == 0;
}

void descriptors_raise_limit(void) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0)
        (void)setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit.rlim_max, limit.rlim_max});
}

char *process_command(pid_t pid) {
    AUTO_FCLOSE FILE *file = process_open(pid, "cmdline");
    char *command = allocate(COMMAND_MAX + 1, 1);
    size_t length = file ? fread(command, 1, COMMAND_MAX, file) : 0;
    while (length && !command[length - 1])
        length--;
    for (size_t i = 0; i < length; i++)
        if (!command[i])
            command[i] = ' ';
    return command;
}

uint64_t process_namespace(pid_t pid, const char *kind) {
    struct stat status;
    return stat(process_path(pid, "ns/%s", kind).text, &status) == 0 ? status.st_ino : 0;
}

struct connection {
    pid_t pid;
    struct sockaddr_un address;
    socklen_t address_length;
    uint64_t timeout_ms;
    int fd;
};

/* Returns 0 or a negative errno. Connecting waits while the listener's queue is full. */
static int connect_once(void *context) {
    struct connection *target = context;
    struct timeval timeout = {(time_t)(target->timeout_ms / 1000),
                              (suseconds_t)(target->timeout_ms % 1000 * 1000 + 1)};
    target->fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    if (target->fd >= 0 &&
        setsockopt(target->fd, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof timeout) == 0 &&
        connect(target->fd, (struct sockaddr *)&target->address, target->address_length) == 0)
        return 0;
    close_pointed(&target->fd);
    return -errno;
}

struct network_task {
    pid_t pid;
    int (*work)(void *context);
    void *context;
    int error;
};

static int run_in_network(void *argument) {
    struct network_task *task = argument;
    AUTO_FCLOSE FILE *network = process_open(task->pid, "ns/net");
    bool entered = network && setns(fileno(network), CLONE_NEWNET) == 0;
    task->error = entered ? task->work(task->context) : -errno;
    return 0;
}

int process_run_in_network(pid_t pid, int (*work)(void *context), void *context) {
    if (process_shares(pid, "ns/net"))
        return work(context);
    struct network_task task = {pid, work, context, -EAGAIN};
    (void)run_on_own_thread(run_in_network, &task);
    return task.error;
}

static int make_pair(void *ends) {
    return socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0 ? -errno : 0;
}

int process_make_socket_pair(pid_t pid, int ret_ends[2]) {
    int error = process_run_in_network(pid, make_pair, ret_ends);
    return error ? fail_errno(-error, "cannot make a socket pair") : 0;
}

/* Abstract sockets belong to a network namespace. Anyone may read the list of them. */
static bool listens_in_another_network(const struct connection *target) {
    if (process_namespace(target->pid, "net") == process_namespace(getpid(), "net"))
        return false;
    AUTO_FREE char *ending = text_format(" @%s\n", target->address.sun_path + 1);
    AUTO_FREE char *line = process_find_line(target->pid, "net/unix", ending);
    return line != NULL;
}

static int connect_anywhere(struct connection *target) {
    int error = connect_once(target);
    if (error == -ECONNREFUSED && listens_in_another_network(target)) {
        error = process_run_in_network(target->pid, connect_once, target);
        if (error == -EPERM || error == -EACCES)
            return fail(OUTCOME_REFUSED,
                        "process %d is in another network namespace, which takes root to enter; "
                        "run snapctl as root, or inside its container",
                        target->pid);
    }
    if (error == -EAGAIN)
        return fail(OUTCOME_RETRY, "process %d is not taking connections", target->pid);
    if (error && error != -ECONNREFUSED)
        return fail_errno(-error, "cannot connect to process %d", target->pid);
    return 0;
}

/* Anyone can bind an abstract name, so the name alone proves nothing. */
static int check_peer(const struct process *process, int fd) {
    struct ucred peer;
    socklen_t size = sizeof peer;
    if (getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &size) < 0)
        return fail_errno(errno, "cannot identify the socket of process %d", process->pid);
    if (peer.pid != process->pid)
        return fail(OUTCOME_FAILED, "the control socket of process %d is held by process %d",
                    process->pid, peer.pid);
    if (caller && peer.uid != caller->credentials.uid) /* a pid may have come round again */
        return fail(OUTCOME_REFUSED,
                    "you may not trace process %d, so the agent does not dump it: it is another "
                    "user's",
                    process->pid);
    if (process_is_foreign(process))
        return fail(OUTCOME_REFUSED,
                    "process %d belongs to another user (uid %u); run snapctl as that user, or "
                    "as root",
                    process->pid, process->uid);
    return 0;
}

int process_connect(const struct process *process, uint64_t timeout_ms, int *ret_fd) {
    struct connection target = {.pid = process->pid, .timeout_ms = timeout_ms, .fd = -1};
    uint64_t pid_namespace = process_namespace(process->nested ? process->pid : getpid(), "pid");
    target.address_length = control_address(pid_namespace, process->inner_pid, &target.address);
    TRY(connect_anywhere(&target));

    int result = target.fd < 0 ? 0 : check_peer(process, target.fd);
    if (result < 0)
        close_pointed(&target.fd);
    *ret_fd = target.fd;
    return result;
}

char *read_text_file(const char *path) {
    AUTO_FCLOSE FILE *file = fopen(path, "re");
    AUTO_FREE char *text = NULL;
    return file && getdelim(&text, &(size_t){0}, '\0', file) > 0 ? TAKE(text) : must(strdup(""));
}
