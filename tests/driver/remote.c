/* The restore thread reads orders from one pipe and answers on another. Its name gives their
 * numbers, and others open them through /proc. So nothing has a name that two clones could share,
 * or that another PID namespace would change. */
#include "tests/driver/remote.h"

#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <stdio.h>
#include <sys/file.h>
#include <unistd.h>

#define THREAD_PREFIX "cuda"

/* Each is smaller than PIPE_BUF, so it arrives whole. */
struct letter {
    uint64_t ticket; /* tells an answer from one that a killed caller left behind */
    struct order order;
    CUresult result;
    CUprocessState state;
};

struct listener {
    pid_t tid;
    long orders, answers;
};

static int orders[2] = {-1, -1}, answers[2] = {-1, -1};

static bool receive(int fd, struct letter *ret_letter) {
    return TEMP_FAILURE_RETRY(read(fd, ret_letter, sizeof *ret_letter)) == sizeof *ret_letter;
}

static bool post(int fd, const struct letter *letter) {
    return TEMP_FAILURE_RETRY(write(fd, letter, sizeof *letter)) == sizeof *letter;
}

static void *serve(void *unused) {
    for (struct letter letter; receive(orders[0], &letter);) {
        letter.result = checkpoint_obey(&letter.order, &letter.state);
        if (!post(answers[1], &letter))
            break;
    }
    return unused;
}

/* A caller learns that the process has ended when its pipe does. */
static void close_in_child(void) {
    for (size_t end = 0; end < 2; end++) {
        close_pointed(&orders[end]);
        close_pointed(&answers[end]);
    }
}

void remote_listen(void) {
    if (pipe2(orders, O_CLOEXEC) < 0 || pipe2(answers, O_CLOEXEC) < 0)
        abort();
    pthread_atfork(NULL, NULL, close_in_child);
    char name[32];
    (void)snprintf(name, sizeof name, THREAD_PREFIX "%x+%x", orders[1], answers[0]);
    pthread_t thread;
    if (thread_start(&thread, serve, NULL) < 0)
        abort();
    (void)pthread_setname_np(thread, name); /* before any other process can look for it */
    (void)pthread_detach(thread);
}

static bool read_listener(const char *comm_path, struct listener *ret_listener) {
    char name[32] = "", *end;
    AUTO_CLOSE int fd = open(comm_path, O_RDONLY | O_CLOEXEC);
    if (read(fd, name, sizeof name - 1) < 0 ||
        strncmp(name, THREAD_PREFIX, strlen(THREAD_PREFIX)) != 0)
        return false;
    ret_listener->orders = strtol(name + strlen(THREAD_PREFIX), &end, 16);
    ret_listener->answers = strtol(end, NULL, 16);
    ret_listener->tid = (pid_t)strtol(strstr(comm_path, "task/") + strlen("task/"), NULL, 10);
    return *end == '+';
}

static CUresult find_listener(pid_t pid, struct listener *ret_listener) {
    char pattern[48];
    (void)snprintf(pattern, sizeof pattern, "/proc/%d/task/*/comm", pid);
    CLEANUP(globfree) glob_t threads = {0};
    REQUIRE(glob(pattern, 0, NULL, &threads) == 0, NOT_INITIALIZED);
    for (size_t i = 0; i < threads.gl_pathc; i++)
        if (read_listener(threads.gl_pathv[i], ret_listener))
            return CUDA_SUCCESS;
    return CUDA_ERROR_NOT_INITIALIZED;
}

CUresult remote_find_thread(pid_t pid, pid_t *ret_tid) {
    struct listener listener;
    CHECK(find_listener(pid, &listener));
    return ANSWER(ret_tid, listener.tid);
}

static int open_pipe(pid_t pid, long fd, int mode) {
    char path[48];
    (void)snprintf(path, sizeof path, "/proc/%d/fd/%ld", pid, fd);
    return open(path, mode | O_CLOEXEC);
}

CUresult remote_give(pid_t pid, const struct order *order, CUprocessState *ret_state) {
    struct listener listener;
    CHECK(find_listener(pid, &listener));
    AUTO_CLOSE int to = open_pipe(pid, listener.orders, O_RDWR); /* so never SIGPIPE */
    AUTO_CLOSE int from = open_pipe(pid, listener.answers, O_RDONLY);
    struct letter letter = {.ticket = monotonic_ns(), .order = *order}, answer;
    REQUIRE(TEMP_FAILURE_RETRY(flock(from, LOCK_EX)) == 0 && post(to, &letter), OPERATING_SYSTEM);
    do
        REQUIRE(receive(from, &answer), OPERATING_SYSTEM);
    while (answer.ticket != letter.ticket);
    *ret_state = answer.state;
    return answer.result;
}
