/* sigaction and its kin. They only forward, except for an intercepted signal. All of this may run
 * in a signal handler, and before the library's constructor. */
#include "shim/control/sigaction.h"

#include <dlfcn.h>
#include <errno.h>
#include <sched.h>
#include <stdatomic.h>
#include <unistd.h>

#include "common/base/util.h"
#include "common/protocol/helper_request.h"
#include "shim/control/waits.h"

#define EXPORT __attribute__((visibility("default")))

enum call {
    SIGACTION,
    SIGNAL,
    SYSV_SIGNAL,
    SIGSET,
    CALL_COUNT
};

static atomic_int intercepted;
static signal_taker *taker;
static bool ends_process;

/* A child of vfork shares this memory, but has dispositions of its own. */
static _Atomic pid_t owner;

static struct {
    atomic_flag busy;
    struct sigaction wanted; /* by the program */
    struct sigaction behind_crash_handler;
    siginfo_t taken; /* the last that the taker took */
    bool even_if_ignored;
    bool delivered; /* the program has had the signal */
} state = {.busy = ATOMIC_FLAG_INIT};

UNSANITIZED static void *next_definition(enum call call) {
    static const char *const names[] = {"sigaction", "signal", "__sysv_signal", "sigset"};
    static void *_Atomic found[CALL_COUNT];
    if (!found[call])
        found[call] = dlsym(RTLD_NEXT, names[call]);
    return found[call];
}

/* dlsym is not safe in a signal handler. */
__attribute__((constructor)) static void find_definitions(void) {
    for (enum call call = 0; call < CALL_COUNT; call++)
        (void)next_definition(call);
}

UNSANITIZED static int real_sigaction(int signal, const struct sigaction *action,
                                      struct sigaction *ret_old) {
    return ((__typeof__(sigaction) *)next_definition(SIGACTION))(signal, action, ret_old);
}

static sigset_t hold_state(void) {
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    while (atomic_flag_test_and_set(&state.busy))
        sched_yield();
    return previous;
}

static void release_state(const sigset_t *previous) {
    atomic_flag_clear(&state.busy);
    pthread_sigmask(SIG_SETMASK, previous, NULL);
}

#define STATE_SCOPE CLEANUP(release_state) __attribute__((unused)) sigset_t mask_ = hold_state()

static bool has_handler(const struct sigaction *action) {
    return action->sa_handler != SIG_DFL && action->sa_handler != SIG_IGN;
}

static bool has_crash_flags(const struct sigaction *action) {
    const int flags = (int)SA_RESETHAND | SA_NODEFER | SA_ONSTACK;
    return has_handler(action) && (action->sa_flags & flags) == flags;
}

/* LLVM, as in Triton, takes SIGUSR2 along with the signals of a crash, and so does a shell that has
 * a trap on exit. Their handlers clean up and end the process. Runtimes that have one handler for
 * all signals, such as Go's and Python's, set other flags. */
static bool is_crash_handler(const struct sigaction *action) {
    bool is_bare =
        has_handler(action) && !(action->sa_flags & (SA_ONSTACK | SA_RESTART | SA_SIGINFO));
    struct sigaction trap;
    return (is_bare || has_crash_flags(action)) && real_sigaction(SIGTRAP, NULL, &trap) == 0 &&
           trap.sa_handler == action->sa_handler;
}

static struct sigaction *action_to_run(void) {
    bool skips = !ends_process && is_crash_handler(&state.wanted);
    return skips ? &state.behind_crash_handler : &state.wanted;
}

static void on_signal(int signal, siginfo_t *info, void *context);

/* Ours has the program's mask and flags, so that its handler runs as it would have. */
static void apply_state(void) {
    struct sigaction ours = state.wanted;
    if (ours.sa_handler != SIG_IGN || state.even_if_ignored) {
        bool is_plain = has_handler(&ours) && !has_crash_flags(&ours);
        int flags = is_plain ? ours.sa_flags : SA_RESTART | SA_ONSTACK;
        if (!has_handler(
                &ours)) /* so that wait_after_signal() sees the signals that come meanwhile */
            sigfillset(&ours.sa_mask);
        ours.sa_flags = (flags | SA_SIGINFO) & ~(int)SA_RESETHAND;
        ours.sa_sigaction = on_signal;
    }
    (void)real_sigaction(intercepted, &ours, NULL);
}

static void run_handler(const struct sigaction *action, int signal, siginfo_t *info,
                        void *context) {
    if (!has_handler(action))
        return;
    if (action->sa_flags & SA_SIGINFO)
        action->sa_sigaction(signal, info, context);
    else
        action->sa_handler(signal);
}

static void change_mask(int how, int signal, sigset_t *ret_previous) {
    sigset_t one;
    sigemptyset(&one);
    sigaddset(&one, signal);
    pthread_sigmask(how, &one, ret_previous);
}

/* The process may outlive it: some defaults only stop it, and pid 1 is spared all. */
static void take_default_action(int signal) {
    (void)real_sigaction(signal, &(struct sigaction){.sa_handler = SIG_DFL}, NULL);
    change_mask(SIG_UNBLOCK, signal, NULL);
    (void)raise(signal);
    if (getpid() == owner) {
        STATE_SCOPE;
        apply_state();
    }
}

static bool is_handed_back(const siginfo_t *info) {
    return info->si_code == SI_QUEUE && info->si_value.sival_int == HELPER_HANDED_BACK;
}

static pid_t sender_of(const siginfo_t *info) {
    bool known = info->si_code == SI_USER || info->si_code == SI_QUEUE || info->si_code == SI_TKILL;
    return known ? info->si_pid : 0;
}

/* A program raises the signal for its own ends, too: to stop its threads, as the JVM does, to pass
 * it to an earlier handler, or to end by it once it has had it. None of these is a request. */
static bool offer(const siginfo_t *info) {
    {
        STATE_SCOPE;
        bool is_for_handler = info->si_code == SI_TKILL && has_handler(action_to_run());
        if (is_handed_back(info) ||
            (sender_of(info) == owner && (ends_process ? state.delivered : is_for_handler)))
            return false;
        state.taken = *info;
    }
    return taker(sender_of(info));
}

static struct sigaction begin_delivery(siginfo_t *info) {
    STATE_SCOPE;
    struct sigaction *kept = action_to_run(), action = *kept;
    if (is_handed_back(info) && state.taken.si_signo)
        *info = state.taken;
    if (has_handler(&action) && (action.sa_flags & (int)SA_RESETHAND))
        kept->sa_handler = SIG_DFL;
    state.delivered = true;
    return action;
}

static void on_signal(int signal, siginfo_t *info, void *context) {
    int program_errno = errno;
    bool owned = getpid() == owner;
    if (owned && offer(info)) {
        wait_after_signal(context);
        errno = program_errno;
        return;
    }
    struct sigaction action = owned ? begin_delivery(info) : state.wanted;
    if (action.sa_handler == SIG_DFL && ends_process)
        take_default_action(signal);
    if (!has_handler(&action))
        wait_after_signal(context);
    errno = program_errno;
    run_handler(&action, signal, info, context);
}

static void after_fork_in_child(void) {
    atomic_flag_clear(&state.busy);
    STATE_SCOPE;
    state.even_if_ignored = state.delivered = false;
    owner = getpid();
    apply_state();
}

void signals_intercept(int signal, signal_taker *take, bool may_end, bool even_if_ignored) {
    if (!intercepted)
        (void)pthread_atfork(NULL, NULL, after_fork_in_child);
    STATE_SCOPE;
    if (!intercepted) {
        (void)real_sigaction(signal, NULL, &state.wanted);
        taker = take;
        ends_process = may_end;
        owner = getpid();
        intercepted = signal;
    }
    state.even_if_ignored = even_if_ignored;
    apply_state();
}

UNSANITIZED static bool is_intercepted(int signal) {
    return signal && signal == intercepted && getpid() == owner;
}

static struct sigaction exchange_action(const struct sigaction *action) {
    STATE_SCOPE;
    struct sigaction old = state.wanted;
    if (action) {
        if (!has_crash_flags(&old) && !is_crash_handler(&old))
            state.behind_crash_handler = old;
        state.wanted = *action;
        apply_state();
    }
    return old;
}

UNSANITIZED EXPORT int sigaction(int signal, const struct sigaction *action,
                                 struct sigaction *ret_old) {
    if (!is_intercepted(signal))
        return real_sigaction(signal, action, ret_old);
    struct sigaction old = exchange_action(action);
    if (ret_old)
        *ret_old = old;
    return 0;
}

/* glibc's other ways to set a handler do not go through the exported sigaction. */
static sighandler_t set_handler(enum call call, int signal, sighandler_t handler, int flags) {
    if (!is_intercepted(signal) || handler == SIG_ERR)
        return ((sighandler_t(*)(int, sighandler_t))next_definition(call))(signal, handler);
    struct sigaction action = {.sa_handler = handler, .sa_flags = flags};
    return exchange_action(call == SIGSET && handler == SIG_HOLD ? NULL : &action).sa_handler;
}

EXPORT sighandler_t signal(int signal, sighandler_t handler) {
    return set_handler(SIGNAL, signal, handler, SA_RESTART);
}

/* What signal() becomes in a program that is compiled as strict ISO C. */
EXPORT sighandler_t __sysv_signal(int signal, sighandler_t handler) {
    return set_handler(SYSV_SIGNAL, signal, handler, (int)SA_RESETHAND | SA_NODEFER);
}

EXPORT sighandler_t sysv_signal(int signal, sighandler_t handler) {
    return __sysv_signal(signal, handler);
}

EXPORT sighandler_t sigset(int signal, sighandler_t handler) {
    sighandler_t old = set_handler(SIGSET, signal, handler, 0);
    if (old == SIG_ERR || !is_intercepted(signal))
        return old;
    sigset_t previous;
    change_mask(handler == SIG_HOLD ? SIG_BLOCK : SIG_UNBLOCK, signal, &previous);
    return sigismember(&previous, signal) ? SIG_HOLD : old;
}
