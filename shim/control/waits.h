/* Keeps a thread's sleep or wait going when the interruption was ours. These are for signal
 * handlers, and take the handler's context. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <ucontext.h>

/* Whether the thread was blocked in a system call, which it has left or is about to make again. */
bool wait_was_under_way(const ucontext_t *context);

/* After a signal that was only for us. The wait goes on for the time that it has left, unless a
 * signal of the program's has come too. */
void wait_after_signal(const ucontext_t *context);

/* The same after CRIU, which would start the call again with its whole timeout, and past any
 * signal that should end it. Bit N of `arrived` is for a signal N that another thread may have
 * taken. */
void wait_after_freeze(ucontext_t *context, uint64_t arrived);
