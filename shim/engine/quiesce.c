#include "shim/engine/quiesce.h"

#include "common/base/util.h"
#include "shim/core/gate.h"
#include "shim/engine/replay.h"
#include "shim/objects/context/context.h"
#include "shim/objects/context/stream_capture.h"
#include "shim/objects/memory/allocation.h"

#define POLL_NS 50000

static bool no_capture_is_open(void) {
    return !captures_open();
}

static bool wait_until(bool (*condition)(void), uint64_t deadline_ns) {
    while (!condition()) {
        if (monotonic_ns() >= deadline_ns)
            return false;
        sleep_ns(POLL_NS);
    }
    return true;
}

/* A capture can only end with the gate open, and one may begin just as it closes. */
static int close_gate(uint64_t deadline_ns) {
    do {
        if (captures_open())
            gate_open();
        if (!wait_until(no_capture_is_open, deadline_ns))
            return fail(OUTCOME_RETRY, "timed out: a stream capture is still open");
        TRY(gate_close());
        if (!wait_until(gate_is_empty, deadline_ns))
            return fail(OUTCOME_RETRY, "timed out: a thread is still inside a driver call, "
                                       "probably waiting for queued GPU work");
    } while (captures_open());
    return 0;
}

static int drain(uint64_t deadline_ns) {
    FOR_EACH_OF(object, RECORD_CONTEXT) {
        if (!context_is_active(object))
            continue;
        CUresult status = context_wait(object, deadline_ns);
        if (status == CUDA_ERROR_NOT_READY)
            return fail(OUTCOME_RETRY, "timed out: the GPU is still running queued work");
        TRY(driver_check(status, "waiting for the GPU"));
        /* This is quick now. It shows any fault, and flushes the device's printf. */
        TRY(enter_context_of(object));
        TRY(DRIVER_CALL(cuCtxSynchronize));
    }
    allocations_reclaim();
    return 0;
}

int quiesce(uint64_t deadline_ns) {
    TRY(close_gate(deadline_ns));
    return drain(deadline_ns);
}

void quiesce_advance(uint64_t launches, uint64_t deadline_ns) {
    uint64_t wanted = gate_launches() + launches;
    gate_open_for(launches);
    while (gate_launches() < wanted && monotonic_ns() < deadline_ns)
        sleep_ns(POLL_NS);
}
