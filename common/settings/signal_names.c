/* The names of signals, and which of them can be the trigger. */
#include <signal.h>
#include <stdio.h>

#include "common/base/failure.h"
#include "common/settings/parse_values.h"
#include "common/settings/string_span.h"

static const char *short_name(int signal) {
    return signal == SIGIO ? "IO" : sigabbrev_np(signal); /* which calls that one POLL */
}

/* What follows RTMIN or RTMAX. */
static int read_realtime_signal(struct span span, int base, const char *sign) {
    uint64_t steps = 0;
    if (span.length && !(span_take_word(&span, sign) && span_take_integer(&span, 10, &steps)))
        return -1;
    if (span.length || steps > (uint64_t)(SIGRTMAX - SIGRTMIN))
        return -1;
    return *sign == '+' ? base + (int)steps : base - (int)steps;
}

/* Negative if it names no signal. */
static int read_signal(struct span span) {
    if (span_is_off(span))
        return 0;
    uint64_t number;
    struct span rest = span;
    if (span_take_integer(&rest, 10, &number))
        return rest.length == 0 && number <= (uint64_t)SIGRTMAX ? (int)number : -1;

    (void)span_take_word(&span, "SIG");
    if (span_take_word(&span, "RTMIN"))
        return read_realtime_signal(span, SIGRTMIN, "+");
    if (span_take_word(&span, "RTMAX"))
        return read_realtime_signal(span, SIGRTMAX, "-");
    for (int signal = 1; signal <= SIGSYS; signal++)
        if (span_is(span, short_name(signal)))
            return signal;
    return -1;
}

/* NULL if the signal can be a trigger. */
static const char *why_no_trigger(int signal) {
    switch (signal) {
    case SIGKILL:
    case SIGSTOP:
        return "it cannot be caught";
    case SIGILL:
    case SIGTRAP:
    case SIGABRT:
    case SIGBUS:
    case SIGFPE:
    case SIGSEGV:
    case SIGSYS:
        return "it reports a fault in the program";
    case SIGCHLD:
    case SIGPIPE:
    case SIGXFSZ:
        return "the program's own work raises it";
    default:
        return signal > SIGSYS && signal < SIGRTMIN ? "the C library keeps it for itself" : NULL;
    }
}

int parse_signal(const char *text, int *ret_signal) {
    int signal = read_signal(span_trimmed(text));
    if (signal < 0)
        return fail(OUTCOME_USAGE, "'%s' is not a signal; try USR2, 12, RTMIN+1 or none", text);
    const char *why = why_no_trigger(signal);
    if (why)
        return fail(OUTCOME_USAGE, "'%s' cannot be the trigger, because %s; try USR1 or RTMIN+1",
                    text, why);
    *ret_signal = signal;
    return 0;
}

void signal_name(int signal, char ret_name[16]) {
    if (signal > 0 && signal <= SIGSYS)
        (void)snprintf(ret_name, 16, "SIG%s", short_name(signal));
    else if (signal == SIGRTMIN)
        (void)snprintf(ret_name, 16, "SIGRTMIN");
    else if (signal > SIGRTMIN && signal <= SIGRTMAX)
        (void)snprintf(ret_name, 16, "SIGRTMIN+%d", (unsigned char)(signal - SIGRTMIN));
    else
        (void)snprintf(ret_name, 16, "%d", signal);
}
