/* Starts the workload only when told, and may handle SIGUSR2 itself, before that or after. */
#include <errno.h>
#include <semaphore.h>
#include <signal.h>

#include "harness/workload.h"

static sem_t handled;
static volatile sig_atomic_t sender;

static void handle(int number, siginfo_t *info, void *context) {
    (void)number, (void)context;
    sender = info->si_pid;
    sem_post(&handled);
}

static void install(void) {
    const struct sigaction action = {.sa_sigaction = handle, .sa_flags = SA_SIGINFO | SA_RESTART};
    EXPECT(sigaction(SIGUSR2, &action, NULL) == 0);
}

/* As LLVM does: one handler for SIGUSR2 and a crash, which puts the old ones back and raises. */
static struct sigaction before_compiler[NSIG];
static const int compilers_signals[] = {SIGTERM, SIGUSR2, SIGTRAP};

static void handle_crash(int number) {
    for (size_t i = 0; i < COUNT_OF(compilers_signals); i++)
        sigaction(compilers_signals[i], &before_compiler[compilers_signals[i]], NULL);
    (void)raise(number);
}

static void compile(void) {
    const struct sigaction action = {.sa_handler = handle_crash,
                                     .sa_flags = SA_NODEFER | (int)SA_RESETHAND | SA_ONSTACK};
    for (size_t i = 0; i < COUNT_OF(compilers_signals); i++)
        sigaction(compilers_signals[i], &action, &before_compiler[compilers_signals[i]]);
}

static void ignore_term(void) {
    EXPECT(signal(SIGTERM, SIG_IGN) != SIG_ERR);
}

static void raise_own(void) {
    EXPECT(raise(SIGUSR2) == 0);
}

static void await_signal(void) {
    while (sem_wait(&handled) < 0)
        EXPECT(errno == EINTR);
    report(sender, "sender");
}

static void count_unawaited(void) {
    int count;
    EXPECT(sem_getvalue(&handled, &count) == 0);
    report(count, "signals");
}

int main(void) {
    EXPECT(sem_init(&handled, 0, 0) == 0);
    return serve(COMMANDS({"open", workload_open}, {"install", install}, {"compile", compile},
                          {"ignore_term", ignore_term}, {"raise", raise_own},
                          {"await_signal", await_signal}, {"count_unawaited", count_unawaited}),
                 workload_commands);
}
