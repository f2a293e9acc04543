#include "shim/core/futex.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "common/base/util.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic uint32_t own_word, *bell = &own_word;

void bell_ring_at(_Atomic uint32_t *word) {
    ++*word;
    (void)syscall(SYS_futex, word, FUTEX_WAKE, 1);
}

void bell_ring(void) {
    LOCK_SCOPE(&lock);
    bell_ring_at(bell);
}

void bell_move(_Atomic uint32_t *word) {
    LOCK_SCOPE(&lock);
    bell_ring_at(bell);
    bell = word ? word : &own_word;
    /* A late waiter may find other memory at its mark, which must not happen to match. */
    *bell += (uint32_t)monotonic_ns() | 1U << 31;
}

struct bell_mark bell_listen(void) {
    LOCK_SCOPE(&lock);
    return (struct bell_mark){bell, *bell};
}

void bell_await(struct bell_mark mark, uint64_t timeout_ns) {
    struct timespec timeout = {(time_t)(timeout_ns / NS_PER_S), (long)(timeout_ns % NS_PER_S)};
    (void)syscall(SYS_futex, mark.word, FUTEX_WAIT, mark.value,
                  timeout_ns == BELL_NEVER ? NULL : &timeout);
}
