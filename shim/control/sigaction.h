/* Stands between one signal and whatever the program has asked to be done with it, now or later.
 * The program reads back its own settings, as if they were in force. */
#pragma once

#include <signal.h>
#include <stdbool.h>

/* Runs in the handler. Returns whether it has taken the signal; if so, the program gets it only if
 * it is queued again, with the value HELPER_HANDED_BACK. */
typedef bool signal_taker(pid_t sender);

/* A signal that is not taken runs the program's handler. Only if it `may_end` the process does it
 * have its default action.
 *
 * Ignoring is passed on through exec, and a handler is not. So unless `even_if_ignored`, a signal
 * that the program ignores is left alone. A later call may change that, and nothing else. */
void signals_intercept(int signal, signal_taker *take, bool may_end, bool even_if_ignored);
