#include "tools/snapctl/base/stop_signals.h"

#include <errno.h>
#include <signal.h>
#include <sys/socket.h>

#include "common/base/failure.h"
#include "common/base/util.h"

static const int numbers[] = {SIGTERM, SIGINT, SIGHUP};
static volatile sig_atomic_t watched_socket, received;

static void on_signal(int number) {
    int error = errno;
    received = number;
    (void)shutdown(watched_socket, SHUT_RDWR);
    errno = error;
}

static void replace_handlers(sighandler_t from, sighandler_t to) {
    struct sigaction old, new = {.sa_handler = to, .sa_flags = SA_RESTART | SA_RESETHAND};
    for (size_t i = 0; i < COUNT_OF(numbers); i++)
        if (sigaction(numbers[i], NULL, &old) == 0 && old.sa_handler == from)
            (void)sigaction(numbers[i], &new, NULL);
}

void stop_signals_defer(int socket) {
    watched_socket = socket;
    replace_handlers(SIG_DFL, on_signal);
}

int stop_signals_check(void) {
    return received ? fail(OUTCOME_FAILED, "stopped by SIG%s", sigabbrev_np(received)) : 0;
}

/* A shell ends its loop only if its child has died of the signal. */
static void end_by_signal(void) {
    (void)fflush(NULL);
    (void)raise(received);
}

void stop_signals_allow(void) {
    replace_handlers(on_signal, SIG_DFL);
    if (received)
        (void)atexit(end_by_signal);
}
