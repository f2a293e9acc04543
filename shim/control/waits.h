/* Keeps a thread's sleep or wait going when the interruption was ours, and ends it when a signal of
 * the program's would have. These are for signal handlers, and take the handler's context. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <ucontext.h>

/* Whether the thread was blocked in a system call, which it has left or is about to make again. */
bool wait_was_under_way(const ucontext_t *context);

/* After a signal that was only for us. The wait goes on for the time that it has left, unless a
 * signal of the program's has come too. */
void wait_after_signal(ucontext_t *context);

/* The same after CRIU, which would start the call again with its whole timeout, and past any
 * signal that should end it. Bit N of `arrived` is for a signal N that another thread may have
 * taken. */
void wait_after_freeze(ucontext_t *context, uint64_t arrived);

/* While a handler holds a thread, the program's signals are blocked there, and go to other threads.
 * These are the ones that would have ended its call. */
uint64_t wait_signals_to_claim(const ucontext_t *context);

/* Waits under a second for one of them. If it comes, it ends the call, and stays pending for this
 * thread alone. */
bool wait_claim_signal(ucontext_t *context, uint64_t signals, long timeout_ns);

/* The last thing that such a handler does. */
void wait_after_hold(ucontext_t *context);
