#include "common/base/util.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

#include "common/base/failure.h"

void close_pointed(int *fd) {
    int saved_errno = errno;
    if (*fd >= 0)
        (void)close(*fd);
    *fd = -1;
    errno = saved_errno;
}

static uint64_t clock_ns(clockid_t clock) {
    struct timespec now;
    (void)clock_gettime(clock, &now);
    return (uint64_t)now.tv_sec * NS_PER_S + (uint64_t)now.tv_nsec;
}

uint64_t monotonic_ns(void) {
    return clock_ns(CLOCK_MONOTONIC);
}

uint64_t thread_cpu_ns(void) {
    return clock_ns(CLOCK_THREAD_CPUTIME_ID);
}

uint64_t realtime_ns(void) {
    return clock_ns(CLOCK_REALTIME);
}

struct timespec realtime_after_ms(uint64_t duration_ms) {
    uint64_t time_ns = realtime_ns() + duration_ms * NS_PER_MS;
    return (struct timespec){(time_t)(time_ns / NS_PER_S), (long)(time_ns % NS_PER_S)};
}

void sleep_ns(uint64_t duration_ns) {
    struct timespec left = {(time_t)(duration_ns / NS_PER_S), (long)(duration_ns % NS_PER_S)};
    while (clock_nanosleep(CLOCK_MONOTONIC, 0, &left, &left) == EINTR)
        continue;
}

int array_reserve(void *array_pointer, size_t *capacity, size_t count, size_t item_size) {
    if (count <= *capacity)
        return 0;
    size_t wanted = MAX(MAX(count, *capacity * 2), 16);
    void *grown = reallocarray(*(void **)array_pointer, wanted, item_size);
    if (!grown)
        return fail_memory();
    *(void **)array_pointer = grown;
    *capacity = wanted;
    return 0;
}

int pread_all(int fd, void *buffer, size_t size, uint64_t offset) {
    for (size_t done = 0; done < size;) {
        ssize_t count = pread(fd, (char *)buffer + done, size - done, (off_t)(offset + done));
        if (count == 0)
            return ENODATA;
        if (count < 0 && errno != EINTR)
            return errno;
        done += (size_t)MAX(count, 0);
    }
    return 0;
}

int pwrite_all(int fd, const void *buffer, size_t size, uint64_t offset) {
    for (size_t done = 0; done < size;) {
        ssize_t count =
            pwrite(fd, (const char *)buffer + done, size - done, (off_t)(offset + done));
        if (count < 0 && errno != EINTR)
            return errno;
        done += (size_t)MAX(count, 0);
    }
    return 0;
}

int pid_open(pid_t pid) {
    return (int)syscall(SYS_pidfd_open, pid, 0);
}

bool pid_has_ended(pid_t pid) {
    AUTO_CLOSE int fd = pid_open(pid);
    return fd < 0 ? errno == ESRCH : poll(&(struct pollfd){fd, POLLIN, 0}, 1, 0) == 1;
}

bool read_if_mapped(void *buffer, uint64_t address, size_t size) {
    struct iovec ours = {buffer, size}, theirs = {(void *)address, size};
    return process_vm_readv(getpid(), &ours, 1, &theirs, 1, 0) == (ssize_t)size;
}

struct size_text size_text(uint64_t bytes) {
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    double value = (double)bytes;
    size_t unit = 0;
    for (; value >= 1023.95; unit++)
        value /= 1024;

    struct size_text result;
    (void)snprintf(result.text, sizeof result.text, "%.*f %s", unit ? 1 : 0, value, units[unit]);
    return result;
}

_Thread_local bool thread_is_ours;

struct start {
    const char *name; /* or NULL */
    void *(*run)(void *);
    void *argument;
};

static void *run_as_ours(void *argument) {
    struct start start = *(struct start *)argument;
    free(argument);
    thread_is_ours = true;
    if (start.name) /* another thread would open a file in /proc for this, which bars a dump */
        (void)pthread_setname_np(pthread_self(), start.name);
    return start.run(start.argument);
}

static int start_thread(pthread_t *ret_thread, struct start wanted) {
    struct start *start = malloc(sizeof *start);
    if (!start)
        return fail_memory();
    *start = wanted;
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    int error = pthread_create(ret_thread, NULL, run_as_ours, start);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    if (error)
        free(start);
    return error ? fail_errno(error, "cannot start a thread") : 0;
}

int thread_start(pthread_t *ret_thread, void *(*run)(void *), void *argument) {
    return start_thread(ret_thread, (struct start){NULL, run, argument});
}

int thread_start_detached(const char *name, void *(*run)(void *), void *argument) {
    pthread_t thread;
    TRY(start_thread(&thread, (struct start){name, run, argument}));
    (void)pthread_detach(thread);
    return 0;
}

struct worker {
    int (*work)(void *context, unsigned worker);
    void *context;
    unsigned number;
    bool threaded;
    pthread_t thread;
    int result;
    char text[FAILURE_TEXT_MAX];
};

static void *worker_run(void *argument) {
    struct worker *worker = argument;
    worker->result = worker->work(worker->context, worker->number);
    if (worker->result < 0)
        COPY_TEXT(worker->text, failure_text());
    return NULL;
}

int run_parallel(unsigned count, int (*work)(void *context, unsigned worker), void *context) {
    if (count == 0)
        return 0;
    struct worker *workers = calloc(count, sizeof *workers);
    if (!workers)
        return fail_memory();

    for (unsigned i = 0; i < count; i++) {
        workers[i] = (struct worker){.work = work, .context = context, .number = i};
        workers[i].threaded = i > 0 && !thread_start(&workers[i].thread, worker_run, &workers[i]);
    }
    /* The first worker runs here, as does any that the system had no thread for. */
    int result = 0;
    for (unsigned i = 0; i < count; i++) {
        if (workers[i].threaded)
            pthread_join(workers[i].thread, NULL);
        else
            worker_run(&workers[i]);
    }
    for (unsigned i = 0; i < count && result == 0; i++)
        if (workers[i].result < 0)
            result = fail(-workers[i].result, "%s", workers[i].text);
    free(workers);
    return result;
}

struct items {
    item_work *work;
    void *context;
    size_t count;
    atomic_size_t next;
};

static int take_items(void *context, unsigned worker) {
    (void)worker;
    struct items *items = context;
    for (size_t i; (i = items->next++) < items->count;)
        TRY(items->work(items->context, i));
    return 0;
}

int run_each(size_t count, unsigned threads, item_work *work, void *context) {
    return run_parallel(threads, take_items, &(struct items){work, context, count, 0});
}

void *allocate_apart(size_t size) {
    const size_t line = 64;
    void *block = aligned_alloc(line, round_up(size, line));
    return block ? memset(block, 0, size) : NULL;
}
