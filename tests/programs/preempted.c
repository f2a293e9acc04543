/* Sets what SIGTERM does, in each of the ways that glibc offers, before the workload or after. */
#include <errno.h>
#include <semaphore.h>
#include <signal.h>
#include <string.h>
#include <unistd.h>

#include "harness/workload.h"

#pragma GCC diagnostic ignored "-Wdeprecated-declarations" /* sigset */

static sem_t handled;
static volatile sig_atomic_t sender;

static void handle(int number) {
    static const char line[] = "handled\n";
    (void)number;
    (void)!write(STDERR_FILENO, line, sizeof line - 1);
    sem_post(&handled);
}

static void handle_with_info(int number, siginfo_t *info, void *context) {
    (void)context;
    sender = info->si_pid;
    handle(number);
}

static void handle_and_end(int number) {
    handle(number);
    (void)signal(number, SIG_DFL);
    (void)kill(getpid(), number);
}

static const char *name_of(sighandler_t handler) {
    if (handler == SIG_DFL || handler == SIG_IGN)
        return handler == SIG_DFL ? "default" : "ignored";
    bool own =
        handler == handle || handler == handle_and_end || (void *)handler == handle_with_info;
    return own ? "own" : "another's";
}

static sighandler_t install_by(const char *way) {
    struct sigaction old, action = {.sa_sigaction = handle_with_info, .sa_flags = SA_SIGINFO};
    if (strcmp(way, "signal") == 0)
        return signal(SIGTERM, handle);
    if (strcmp(way, "sysv_signal") == 0)
        return sysv_signal(SIGTERM, handle);
    if (strcmp(way, "sigset") == 0)
        return sigset(SIGTERM, handle);
    if (strcmp(way, "ending") == 0)
        return signal(SIGTERM, handle_and_end);
    if (strcmp(way, "ignore") == 0)
        return signal(SIGTERM, SIG_IGN);
    EXPECT(sigaction(SIGTERM, &action, &old) == 0);
    return old.sa_handler;
}

static void install(void) {
    report_text(name_of(install_by(next_word())), "old");
}

static void view(void) {
    struct sigaction action;
    EXPECT(sigaction(SIGTERM, NULL, &action) == 0);
    report_text(name_of(action.sa_handler), "handler");
    report(action.sa_flags & (SA_SIGINFO | SA_RESTART), "flags");
}

static void await_signal(void) {
    while (sem_wait(&handled) < 0)
        EXPECT(errno == EINTR);
    report(sender, "sender");
}

int main(void) {
    EXPECT(sem_init(&handled, 0, 0) == 0);
    return serve(COMMANDS({"open", workload_open}, {"install", install}, {"view", view},
                          {"await_signal", await_signal}),
                 workload_commands);
}
