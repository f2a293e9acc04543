/* How snapctl tells a copy that its sockets are on another address than at the dump. It queues the
 * signal of thread_signal.h to every thread twice, for the old endpoint and then for the new one.
 * Port 0 stands for every bind, and for each connection to an ephemeral port. */
#pragma once

#include <assert.h>
#include <signal.h>

#include "common/base/endpoint.h"

#define ADDRESS_MOVE_CODE SI_ASYNCIO

/* Its si_errno is a serial number, by which a process takes it only once. */
union address_move_signal {
    siginfo_t info;
    struct {
        int header[6]; /* up to si_pid and si_uid, which the kernel rewrites */
        struct endpoint endpoint;
    };
};
static_assert(sizeof(struct endpoint) <= 24, "the kernel passes on no more");
