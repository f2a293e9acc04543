/* libc's sleeps and waits. The kernel restarts none of them after a signal handler, and does not
 * say what is left of most timeouts. So each is called again here, if the interruption was ours.
 * All of this may run in a signal handler, and before the library's constructor. */
#undef _FORTIFY_SOURCE /* it defines some of these names */
#include "shim/control/waits.h"

#include <dlfcn.h>
#include <errno.h>
#include <linux/futex.h>
#include <poll.h>
#include <semaphore.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/select.h>
#include <sys/syscall.h>
#include <threads.h>
#include <time.h>
#include <unistd.h>

#include "common/base/util.h"

#define EXPORT UNSANITIZED __attribute__((visibility("default")))
#define SYSCALL_BYTES 2
#define STANDARD_SIGNALS 0x7fffffffU

int __poll_chk(struct pollfd *fds, nfds_t count, int timeout, size_t size);
int __ppoll_chk(struct pollfd *fds, nfds_t count, const struct timespec *timeout,
                const sigset_t *mask, size_t size);

/* clang-format off */
#define FOR_EACH_CALL(X)                                                                           \
    X(clock_nanosleep) X(poll) X(__poll_chk) X(ppoll) X(__ppoll_chk) X(select) X(pselect)          \
    X(epoll_wait) X(epoll_pwait) X(pause) X(sigsuspend) X(sigtimedwait) X(sem_timedwait)           \
    X(sem_clockwait)
/* clang-format on */

#define DECLARE(name) static void *_Atomic next_##name;
FOR_EACH_CALL(DECLARE)

UNSANITIZED static void *find(void *_Atomic *next, const char *name) {
    if (!*next)
        *next = dlsym(RTLD_NEXT, name);
    return *next;
}

#define FIND(name) find(&next_##name, #name)
#define NEXT(name) ((__typeof__(name) *)FIND(name))

/* dlsym is not safe in a signal handler. */
__attribute__((constructor)) static void find_definitions(void) {
#define FIND_NOW(name) (void)FIND(name);
    FOR_EACH_CALL(FIND_NOW)
}

enum state {
    NOT_WAITING,
    WAITING,
    INTERRUPTED_BY_US,
};

static _Thread_local volatile enum state state __attribute__((tls_model("initial-exec")));

/* The instruction of a system call leaves the address of its successor in rcx. */
static bool is_about_to_restart(const greg_t *registers) {
    return registers[REG_RCX] == registers[REG_RIP] + SYSCALL_BYTES;
}

static bool has_failed_with_eintr(const greg_t *registers) {
    return registers[REG_RCX] == registers[REG_RIP] && registers[REG_RAX] == -EINTR;
}

bool wait_was_under_way(const ucontext_t *context) {
    const greg_t *registers = context->uc_mcontext.gregs;
    return is_about_to_restart(registers) || has_failed_with_eintr(registers);
}

static bool is_among(greg_t call, const greg_t *calls, size_t count) {
    while (count && calls[count - 1] != call)
        count--;
    return count;
}

#define IS_AMONG(call, ...)                                                                        \
    is_among(call, (const greg_t[]){__VA_ARGS__}, COUNT_OF(((const greg_t[]){__VA_ARGS__})))

/* These take the registers of a thread that is about to make the call again. */

static bool is_futex_wait(const greg_t *registers) {
    return registers[REG_RAX] == SYS_futex &&
           IS_AMONG((int)registers[REG_RSI] & FUTEX_CMD_MASK, FUTEX_WAIT, FUTEX_WAIT_BITSET);
}

static bool is_wrapped_here(const greg_t *registers) {
    return (is_futex_wait(registers) && registers[REG_R10]) ||
           IS_AMONG(registers[REG_RAX], SYS_clock_nanosleep, SYS_poll, SYS_ppoll, SYS_select,
                    SYS_pselect6, SYS_epoll_wait, SYS_epoll_pwait, SYS_pause, SYS_rt_sigsuspend,
                    SYS_rt_sigtimedwait);
}

static bool is_ended_by_any_handler(const greg_t *registers) {
    return is_wrapped_here(registers) ||
           IS_AMONG(registers[REG_RAX], SYS_nanosleep, SYS_epoll_pwait2, SYS_semop, SYS_semtimedop,
                    SYS_msgrcv, SYS_msgsnd, SYS_io_getevents, SYS_io_pgetevents);
}

/* Others, such as fork, are made again after any handler, and must never fail with EINTR. */
static bool heeds_sa_restart(const greg_t *registers) {
    return is_futex_wait(registers) ||
           IS_AMONG(registers[REG_RAX], SYS_read, SYS_readv, SYS_write, SYS_writev, SYS_recvfrom,
                    SYS_recvmsg, SYS_recvmmsg, SYS_sendto, SYS_sendmsg, SYS_sendmmsg, SYS_sendfile,
                    SYS_splice, SYS_accept, SYS_accept4, SYS_connect, SYS_wait4, SYS_waitid,
                    SYS_open, SYS_openat, SYS_ioctl, SYS_flock, SYS_fcntl, SYS_mq_timedreceive,
                    SYS_mq_timedsend);
}

/* Those of the signals that would have ended the call, had our handler not been in between. A set
 * is the kernel's, with signal N as bit N - 1. */
static uint64_t ending_signals(const ucontext_t *context, uint64_t signals) {
    const greg_t *registers = context->uc_mcontext.gregs;
    bool restarts = is_about_to_restart(registers);
    bool any_will_do = restarts ? is_ended_by_any_handler(registers)
                                : has_failed_with_eintr(registers) && state == INTERRUPTED_BY_US;
    if (!any_will_do && !(restarts && heeds_sa_restart(registers)))
        return 0;
    uint64_t ending = 0;
    struct sigaction action;
    for (int signal = 1; signals; signal++, signals >>= 1)
        if (signals & 1 && !sigismember(&context->uc_sigmask, signal) &&
            sigaction(signal, NULL, &action) == 0 && action.sa_handler != SIG_DFL &&
            action.sa_handler != SIG_IGN && (any_will_do || !(action.sa_flags & SA_RESTART)))
            ending |= 1ULL << (signal - 1);
    return ending;
}

static void end_call(ucontext_t *context) {
    greg_t *registers = context->uc_mcontext.gregs;
    if (is_about_to_restart(registers)) {
        registers[REG_RIP] += SYSCALL_BYTES;
        registers[REG_RAX] = -EINTR;
    }
    if (state == INTERRUPTED_BY_US)
        state = WAITING;
}

/* The kernel offers a signal for the process to the main thread first. */
static void end_call_if_signalled(ucontext_t *context, uint64_t arrived) {
    uint64_t pending;
    if (gettid() == getpid() && syscall(SYS_rt_sigpending, &pending, sizeof pending) == 0 &&
        ending_signals(context, arrived | pending))
        end_call(context);
}

void wait_after_signal(ucontext_t *context) {
    if (state == WAITING && has_failed_with_eintr(context->uc_mcontext.gregs))
        state = INTERRUPTED_BY_US;
    end_call_if_signalled(context, 0);
}

void wait_after_freeze(ucontext_t *context, uint64_t arrived) {
    const greg_t *registers = context->uc_mcontext.gregs;
    /* The state alone cannot tell: a handler may block in another call, or jump out of the wait. */
    if (state != NOT_WAITING && is_about_to_restart(registers) && is_wrapped_here(registers))
        end_call(context);
    if (state != NOT_WAITING && has_failed_with_eintr(registers))
        state = INTERRUPTED_BY_US;
    end_call_if_signalled(context, arrived >> 1);
}

/* Claiming a real-time signal could put it behind later ones. */
uint64_t wait_signals_to_claim(const ucontext_t *context) {
    return ending_signals(context, STANDARD_SIGNALS);
}

bool wait_claim_signal(ucontext_t *context, uint64_t signals, long timeout_ns) {
    siginfo_t info;
    long signal = syscall(SYS_rt_sigtimedwait, &signals, &info, &(struct timespec){0, timeout_ns},
                          sizeof signals);
    if (signal < 0)
        return false;
    (void)syscall(SYS_rt_tgsigqueueinfo, getpid(), gettid(), signal, &info);
    end_call(context);
    return true;
}

void wait_after_hold(ucontext_t *context) {
    if (!wait_claim_signal(context, wait_signals_to_claim(context), 0))
        end_call_if_signalled(context, 0);
}

struct wait {
    enum state outer; /* a signal handler may wait too */
    int program_errno;
    uint64_t start_ns, waited_ns;
    struct timespec left;
};

UNSANITIZED static struct wait begin(bool is_timed) {
    struct wait wait = {state, errno, .start_ns = is_timed ? monotonic_ns() : 0};
    state = WAITING;
    return wait;
}

UNSANITIZED static bool must_go_on(struct wait *wait, bool was_interrupted) {
    bool goes_on = was_interrupted && state == INTERRUPTED_BY_US;
    state = goes_on ? WAITING : wait->outer;
    if (goes_on) {
        errno = wait->program_errno;
        wait->waited_ns = monotonic_ns() - wait->start_ns;
    }
    return goes_on;
}

/* The body of a function that makes the call, which may use `wait`. */
#define RETURN_WHEN_OVER(is_timed, call)                                                           \
    for (struct wait wait = begin(is_timed);;) {                                                   \
        int result = call;                                                                         \
        if (!must_go_on(&wait, result < 0 && errno == EINTR))                                      \
            return result;                                                                         \
    }

UNSANITIZED static int left_ms(const struct wait *wait, int timeout) {
    return timeout > 0 ? timeout - (int)MIN(wait->waited_ns / NS_PER_MS, (uint64_t)timeout)
                       : timeout;
}

UNSANITIZED static const struct timespec *left(struct wait *wait, const struct timespec *timeout) {
    if (!timeout || !wait->waited_ns)
        return timeout;
    long ns = timeout->tv_nsec - (long)(wait->waited_ns % NS_PER_S);
    time_t s = timeout->tv_sec - (time_t)(wait->waited_ns / NS_PER_S) - (ns < 0);
    wait->left =
        s < 0 ? (struct timespec){0} : (struct timespec){s, ns < 0 ? ns + (long)NS_PER_S : ns};
    return &wait->left;
}

EXPORT int poll(struct pollfd *fds, nfds_t count, int timeout) {
    RETURN_WHEN_OVER(timeout > 0, NEXT(poll)(fds, count, left_ms(&wait, timeout)));
}

EXPORT int __poll_chk(struct pollfd *fds, nfds_t count, int timeout, size_t size) {
    RETURN_WHEN_OVER(timeout > 0, NEXT(__poll_chk)(fds, count, left_ms(&wait, timeout), size));
}

EXPORT int ppoll(struct pollfd *fds, nfds_t count, const struct timespec *timeout,
                 const sigset_t *mask) {
    RETURN_WHEN_OVER(timeout, NEXT(ppoll)(fds, count, left(&wait, timeout), mask));
}

EXPORT int __ppoll_chk(struct pollfd *fds, nfds_t count, const struct timespec *timeout,
                       const sigset_t *mask, size_t size) {
    RETURN_WHEN_OVER(timeout, NEXT(__ppoll_chk)(fds, count, left(&wait, timeout), mask, size));
}

/* It leaves the time that is left in `timeout`. */
EXPORT
int select(int count, fd_set *reads, fd_set *writes, fd_set *errors, struct timeval *timeout) {
    RETURN_WHEN_OVER(false, NEXT(select)(count, reads, writes, errors, timeout));
}

EXPORT int pselect(int count, fd_set *reads, fd_set *writes, fd_set *errors,
                   const struct timespec *timeout, const sigset_t *mask) {
    RETURN_WHEN_OVER(timeout,
                     NEXT(pselect)(count, reads, writes, errors, left(&wait, timeout), mask));
}

EXPORT int epoll_wait(int fd, struct epoll_event *events, int most, int timeout) {
    RETURN_WHEN_OVER(timeout > 0, NEXT(epoll_wait)(fd, events, most, left_ms(&wait, timeout)));
}

EXPORT int epoll_pwait(int fd, struct epoll_event *events, int most, int timeout,
                       const sigset_t *mask) {
    RETURN_WHEN_OVER(timeout > 0,
                     NEXT(epoll_pwait)(fd, events, most, left_ms(&wait, timeout), mask));
}

EXPORT int pause(void) {
    RETURN_WHEN_OVER(false, NEXT(pause)());
}

EXPORT int sigsuspend(const sigset_t *mask) {
    RETURN_WHEN_OVER(false, NEXT(sigsuspend)(mask));
}

EXPORT int sigtimedwait(const sigset_t *set, siginfo_t *info, const struct timespec *timeout) {
    RETURN_WHEN_OVER(timeout, NEXT(sigtimedwait)(set, info, left(&wait, timeout)));
}

EXPORT int sem_timedwait(sem_t *semaphore, const struct timespec *deadline) {
    RETURN_WHEN_OVER(false, NEXT(sem_timedwait)(semaphore, deadline));
}

EXPORT int sem_clockwait(sem_t *semaphore, clockid_t clock, const struct timespec *deadline) {
    RETURN_WHEN_OVER(false, NEXT(sem_clockwait)(semaphore, clock, deadline));
}

EXPORT int clock_nanosleep(clockid_t clock, int flags, const struct timespec *time,
                           struct timespec *ret_left) {
    struct wait wait = begin(false);
    struct timespec *rest = ret_left ? ret_left : &wait.left;
    for (;; time = flags & TIMER_ABSTIME ? time : rest) {
        int error = NEXT(clock_nanosleep)(clock, flags, time, rest);
        if (!must_go_on(&wait, error == EINTR))
            return error;
    }
}

/* glibc's own versions of the rest do not go through the exported functions. */

EXPORT int sigwaitinfo(const sigset_t *set, siginfo_t *info) {
    return sigtimedwait(set, info, NULL);
}

EXPORT int nanosleep(const struct timespec *duration, struct timespec *ret_left) {
    int error = clock_nanosleep(CLOCK_REALTIME, 0, duration, ret_left);
    if (error)
        errno = error;
    return error ? -1 : 0;
}

EXPORT int thrd_sleep(const struct timespec *duration, struct timespec *ret_left) {
    int error = clock_nanosleep(CLOCK_REALTIME, 0, duration, ret_left);
    return error == EINTR ? -1 : error ? -2 : 0;
}

EXPORT int usleep(useconds_t duration) {
    return nanosleep(&(struct timespec){duration / US_PER_S, duration % US_PER_S * 1000L}, NULL);
}

EXPORT unsigned sleep(unsigned seconds) {
    struct timespec rest = {.tv_sec = seconds};
    return nanosleep(&rest, &rest) < 0 ? (unsigned)rest.tv_sec : 0;
}
