/* For work of ours on a thread of the program. */
#pragma once

#include <errno.h>

#include "common/base/util.h"

/* Until the end of the block, the thread is not cancelled. It then gets its errno back. */
#define PRESERVE_THREAD_STATE()                                                                    \
    CLEANUP(thread_state_restore)                                                                  \
    __attribute__((unused)) struct thread_state thread_state_ = thread_state_save()

struct thread_state {
    int program_errno, cancel_state;
};

static inline struct thread_state thread_state_save(void) {
    struct thread_state saved = {.program_errno = errno};
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &saved.cancel_state);
    return saved;
}

static inline void thread_state_restore(const struct thread_state *saved) {
    pthread_setcancelstate(saved->cancel_state, NULL);
    errno = saved->program_errno;
}
