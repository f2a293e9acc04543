/* The futex that the idle thread waits on. In a pool it lies in shared memory, where other members
 * can signal it. */
#pragma once

#include <stdatomic.h>
#include <stdint.h>

#define FUTEX_NEVER UINT64_MAX

void futex_signal(void);
void futex_signal_at(_Atomic uint32_t *word);

/* Signals it, and moves it to that word; with NULL, back to its own. */
void futex_move(_Atomic uint32_t *word);

/* Read, look for something to do, and then wait: no signal in between is missed. */
struct futex_mark {
    _Atomic uint32_t *word;
    uint32_t value;
};
struct futex_mark futex_read(void);
void futex_wait(struct futex_mark mark, uint64_t timeout_ns);
