/* For work of ours on a thread of the program. */
#pragma once

#include <errno.h>

#include "common/base/util.h"

/* Until the end of the block, the thread is not cancelled. It then gets its errno back. */
#define GUEST_SCOPE()                                                                              \
    CLEANUP(guest_leave) __attribute__((unused)) struct guest guest_ = guest_enter()

struct guest {
    int program_errno, cancel_state;
};

static inline struct guest guest_enter(void) {
    struct guest guest = {.program_errno = errno};
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &guest.cancel_state);
    return guest;
}

static inline void guest_leave(const struct guest *guest) {
    pthread_setcancelstate(guest->cancel_state, NULL);
    errno = guest->program_errno;
}
