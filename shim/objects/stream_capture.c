#include "shim/objects/stream_capture.h"

#include <utlist.h>

#include "common/base/util.h"
#include "hooks.h"
#include "shim/objects/obstacles.h"

struct capture {
    const void *stream; /* its object if it has one */
    CUcontext context;
    bool into_own_graph; /* the program's, which is an obstacle already */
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

static _Thread_local char this_thread;

static const void *identity_of(CUstream handle) {
    if (handle == CU_STREAM_PER_THREAD)
        return &this_thread;
    const struct object *stream = object_find(handle);
    return stream ? (const void *)stream : handle;
}

/* Call it with the lock held. Takes over `capture`. */
static CUresult begun(CUresult status, CUstream stream, bool into_own_graph,
                      struct capture *capture) {
    if (status != CUDA_SUCCESS) {
        free(capture);
        return status;
    }
    *capture = (struct capture){.stream = identity_of(stream), .into_own_graph = into_own_graph};
    if (stream == CU_STREAM_PER_THREAD) /* any other stream ends with its object */
        (void)driver.cuCtxGetCurrent(&capture->context);
    LL_PREPEND(captures, capture);
    open_count++;
    return status;
}

#define BEGIN(stream, into_own_graph, call)                                                        \
    LOCK_SCOPE(&lock);                                                                             \
    struct capture *capture = malloc(sizeof *capture);                                             \
    return capture ? begun(call, stream, into_own_graph, capture) : CUDA_ERROR_OUT_OF_MEMORY

CUresult hook_cuStreamBeginCapture(CUstream hStream) {
    BEGIN(hStream, false, driver.cuStreamBeginCapture(inward(hStream)));
}

CUresult hook_cuStreamBeginCapture_v2(CUstream hStream, CUstreamCaptureMode mode) {
    BEGIN(hStream, false, driver.cuStreamBeginCapture_v2(inward(hStream), mode));
}

CUresult hook_cuStreamBeginCaptureToGraph(CUstream hStream, CUgraph hGraph,
                                          const CUgraphNode *dependencies,
                                          const CUgraphEdgeData *dependencyData,
                                          size_t numDependencies, CUstreamCaptureMode mode) {
    BEGIN(hStream, true,
          driver.cuStreamBeginCaptureToGraph(inward(hStream), hGraph, dependencies, dependencyData,
                                             numDependencies, mode));
}

/* Ends the captures of a stream, or else of a context. Returns whether one made a new graph. */
static bool end(const void *stream, CUcontext context) {
    bool made_graph = false;
    if (!captures_open())
        return false;
    LOCK_SCOPE(&lock);
    for (struct capture *capture = captures, *next; capture; capture = next) {
        next = capture->next;
        if (stream ? capture->stream != stream : capture->context != context)
            continue;
        made_graph |= !capture->into_own_graph;
        LL_DELETE(captures, capture);
        free(capture);
        open_count--;
    }
    return made_graph;
}

void captures_end_stream(const struct object *stream) {
    end(stream, NULL);
}

void captures_end_thread(void) {
    end(&this_thread, NULL);
}

void captures_end_context(CUcontext context) {
    end(NULL, context);
}

CUresult hook_cuStreamEndCapture(CUstream hStream, CUgraph *phGraph) {
    CUresult status = driver.cuStreamEndCapture(inward(hStream), phGraph);
    /* Some failures end the capture too. */
    CUstreamCaptureStatus state = CU_STREAM_CAPTURE_STATUS_NONE;
    if (status != CUDA_SUCCESS)
        (void)driver.cuStreamIsCapturing(inward(hStream), &state);
    bool made_graph =
        hStream && state == CU_STREAM_CAPTURE_STATUS_NONE && end(identity_of(hStream), NULL);
    if (made_graph && status == CUDA_SUCCESS && phGraph && *phGraph)
        obstacle_add(OBSTACLE_GRAPH, (uintptr_t)*phGraph, "cuStreamEndCapture");
    return status;
}
