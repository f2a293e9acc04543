#include "shim/objects/stream_capture.h"

#include <utlist.h>

#include "common/base/util.h"
#include "hooks.h"
#include "shim/objects/obstacles.h"

struct capture {
    const void *stream; /* its object if it has one */
    struct capture *next;
};

/* Held while a capture begins, so that none can begin under captures_record_context(). */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct capture *captures;
static atomic_uint open_count;

bool captures_open(void) {
    return open_count > 0;
}

CUresult captures_record_context(CUcontext context, CUevent event) {
    LOCK_SCOPE(&lock);
    return captures ? CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
                    : driver.cuCtxRecordEvent(context, event);
}

CUresult captures_judge_unsafe_call(void) {
    /* The rule depends on each capture's mode and thread, so ask, with a size that cannot be had.
     */
    CUdeviceptr none;
    CUresult status = captures_open() ? driver.cuMemAlloc_v2(&none, (size_t)1 << 50) : CUDA_SUCCESS;
    return status == CUDA_ERROR_OUT_OF_MEMORY ? CUDA_SUCCESS : status;
}

static const void *identity_of(CUstream handle) {
    static _Thread_local char this_thread;
    if (handle == CU_STREAM_PER_THREAD)
        return &this_thread;
    const struct object *stream = object_find(handle);
    return stream ? (const void *)stream : handle;
}

/* Call it with the lock held. Takes over `capture`. */
static CUresult begun(CUresult status, CUstream stream, struct capture *capture) {
    if (status != CUDA_SUCCESS) {
        free(capture);
        return status;
    }
    capture->stream = identity_of(stream);
    LL_PREPEND(captures, capture);
    open_count++;
    return status;
}

#define BEGIN(stream, call)                                                                        \
    LOCK_SCOPE(&lock);                                                                             \
    struct capture *capture = malloc(sizeof *capture);                                             \
    return capture ? begun(call, stream, capture) : CUDA_ERROR_OUT_OF_MEMORY

CUresult hook_cuStreamBeginCapture(CUstream hStream) {
    BEGIN(hStream, driver.cuStreamBeginCapture(inward(hStream)));
}

CUresult hook_cuStreamBeginCapture_v2(CUstream hStream, CUstreamCaptureMode mode) {
    BEGIN(hStream, driver.cuStreamBeginCapture_v2(inward(hStream), mode));
}

CUresult hook_cuStreamBeginCaptureToGraph(CUstream hStream, CUgraph hGraph,
                                          const CUgraphNode *dependencies,
                                          const CUgraphEdgeData *dependencyData,
                                          size_t numDependencies, CUstreamCaptureMode mode) {
    BEGIN(hStream, driver.cuStreamBeginCaptureToGraph(inward(hStream), hGraph, dependencies,
                                                      dependencyData, numDependencies, mode));
}

static void end(const void *stream) {
    LOCK_SCOPE(&lock);
    struct capture *capture = NULL;
    LL_SEARCH_SCALAR(captures, capture, stream, stream);
    if (capture) {
        LL_DELETE(captures, capture);
        free(capture);
        open_count--;
    }
}

void captures_end_stream(const struct object *stream) {
    if (captures_open())
        end(stream);
}

CUresult hook_cuStreamEndCapture(CUstream hStream, CUgraph *phGraph) {
    CUresult status = driver.cuStreamEndCapture(inward(hStream), phGraph);
    if (status == CUDA_SUCCESS && phGraph && *phGraph)
        obstacle_add(OBSTACLE_GRAPH, (uintptr_t)*phGraph, "cuStreamEndCapture");
    /* Some failures end the capture too. */
    CUstreamCaptureStatus state = CU_STREAM_CAPTURE_STATUS_NONE;
    if (status != CUDA_SUCCESS)
        (void)driver.cuStreamIsCapturing(inward(hStream), &state);
    if (state == CU_STREAM_CAPTURE_STATUS_NONE)
        end(identity_of(hStream));
    return status;
}
