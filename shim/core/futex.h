/* What the keeper waits on. In a pool it lies in shared memory, where other members can ring it. */
#pragma once

#include <stdatomic.h>
#include <stdint.h>

#define BELL_NEVER UINT64_MAX

void bell_ring(void);
void bell_ring_at(_Atomic uint32_t *word);

/* Rings it, and moves it to that word; with NULL, back to its own. */
void bell_move(_Atomic uint32_t *word);

/* Listen, look for something to do, and then wait: no ring in between is missed. */
struct bell_mark {
    _Atomic uint32_t *word;
    uint32_t value;
};
struct bell_mark bell_listen(void);
void bell_await(struct bell_mark mark, uint64_t timeout_ns);
