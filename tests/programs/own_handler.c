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
    return serve(COMMANDS({"open", workload_open}, {"install", install},
                          {"await_signal", await_signal}, {"count_unawaited", count_unawaited}),
                 workload_commands);
}
