/* Takes the signal of common/protocol/thread_signal.h, from the moment that the library is loaded.
 */
#include "common/protocol/thread_signal.h"

#include <dlfcn.h>
#include <errno.h>

#include "common/base/util.h"
#include "common/protocol/address_move.h"
#include "common/protocol/identity_swap.h"
#include "shim/control/moved_addresses.h"
#include "shim/control/reseed.h"
#include "shim/control/sqlite.h"
#include "shim/control/waits.h"

#define SA_RESTORER 0x04000000

/* glibc's sigaction refuses this signal. */
struct kernel_action {
    void (*handler)(int signal, siginfo_t *info, void *context);
    uint64_t flags;
    void (*restorer)(void);
    uint64_t mask;
};

/* Unwinders know a signal's frame by these very instructions. */
__asm__(".pushsection .text\n"
        "nop\n"
        "return_from_signal: movq $15, %rax\n"
        "syscall\n"
        ".popsection");
__attribute__((visibility("hidden"))) void return_from_signal(void);

static struct kernel_action glibc_action;

/* It unwinds the thread, whose cleanup must not run with every signal blocked. */
static void pass_to_glibc(int signal, siginfo_t *info, ucontext_t *context) {
    (void)syscall(SYS_rt_sigprocmask, SIG_SETMASK, &context->uc_sigmask, NULL,
                  sizeof glibc_action.mask);
    glibc_action.handler(signal, info, context);
}

static void on_signal(int signal, siginfo_t *info, void *context) {
    int program_errno = errno;
    uint64_t value = (uintptr_t)info->si_ptr;
    if (info->si_code == SI_QUEUE && !(value & VALUE_IS_COPY))
        wait_after_freeze(context, value);
    else if (info->si_code == SI_QUEUE || info->si_code == SI_TIMER)
        reseed_on_signal(value, info->si_code == SI_TIMER, context);
    else if (info->si_code == IDENTITY_SWAP_CODE)
        sqlite_on_signal(info);
    else if (info->si_code == ADDRESS_MOVE_CODE)
        moved_addresses_on_signal(info);
    else if (glibc_action.flags & SA_SIGINFO)
        pass_to_glibc(signal, info, context);
    errno = program_errno;
}

static void exchange_action(const struct kernel_action *action, struct kernel_action *ret_old) {
    (void)syscall(SYS_rt_sigaction, THREAD_SIGNAL, action, ret_old, sizeof action->mask);
}

__attribute__((constructor)) static void install(void) {
    static const struct kernel_action ours = {on_signal,
                                              SA_SIGINFO | SA_RESTART | SA_ONSTACK | SA_RESTORER,
                                              return_from_signal, UINT64_MAX};
    struct kernel_action old = ours;
    exchange_action(NULL, &old);
    if (old.handler == on_signal)
        return;
    glibc_action = old;
    exchange_action(&ours, NULL);
}

/* glibc installs its handler at the first call. */
__attribute__((visibility("default"))) int pthread_cancel(pthread_t thread) {
    static __typeof__(pthread_cancel) *_Atomic next;
    if (!next)
        next = (__typeof__(pthread_cancel) *)dlsym(RTLD_NEXT, "pthread_cancel");
    int error = next(thread);
    install();
    return error;
}
