/* The futex that the idle thread waits on. In a pool it lies in shared memory, where other members
 * can signal it. */
#pragma once

#include <stdatomic.h>
#include <stdint.h>

#define IDLE_FUTEX_NEVER UINT64_MAX

void idle_futex_signal(void);
void idle_futex_signal_at(_Atomic uint32_t *word);

/* Signals it, and moves it to that word; with NULL, back to its own. */
void idle_futex_move(_Atomic uint32_t *word);

/* Read, look for something to do, and then wait: no signal in between is missed. */
struct idle_futex_mark {
    _Atomic uint32_t *word;
    uint32_t value;
};
struct idle_futex_mark idle_futex_read(void);
void idle_futex_wait(struct idle_futex_mark mark, uint64_t timeout_ns);
