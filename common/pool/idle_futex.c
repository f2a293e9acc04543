#include "common/pool/idle_futex.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "common/base/util.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic uint32_t own_word, *current_word = &own_word;

void idle_futex_signal_at(_Atomic uint32_t *word) {
    ++*word;
    (void)syscall(SYS_futex, word, FUTEX_WAKE, 1);
}

void idle_futex_signal(void) {
    LOCK_SCOPE(&lock);
    idle_futex_signal_at(current_word);
}

void idle_futex_move(_Atomic uint32_t *word) {
    LOCK_SCOPE(&lock);
    idle_futex_signal_at(current_word);
    current_word = word ? word : &own_word;
    /* A late waiter may find other memory at its mark, which must not happen to match. */
    *current_word += (uint32_t)monotonic_ns() | 1U << 31;
}

struct idle_futex_mark idle_futex_read(void) {
    LOCK_SCOPE(&lock);
    return (struct idle_futex_mark){current_word, *current_word};
}

void idle_futex_wait(struct idle_futex_mark mark, uint64_t timeout_ns) {
    struct timespec timeout = {(time_t)(timeout_ns / NS_PER_S), (long)(timeout_ns % NS_PER_S)};
    (void)syscall(SYS_futex, mark.word, FUTEX_WAIT, mark.value,
                  timeout_ns == IDLE_FUTEX_NEVER ? NULL : &timeout);
}
