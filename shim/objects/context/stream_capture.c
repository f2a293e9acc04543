#include "shim/objects/context/stream_capture.h"

#include <utlist.h>

#include "common/base/util.h"
#include "hooks.h"
#include "shim/objects/graphs/graph.h"
#include "shim/objects/translate_arguments.h"

struct capture {
    const void *stream; /* its object if it has one */
    CUcontext context;
    struct object *graph; /* the one that the driver made for it, or NULL */
    CUgraph target;       /* the program's own, or NULL */
#if CUDA_VERSION >= 13030
    CUgraphRecaptureCallback on_mismatch;
    void *mismatch_data;
#endif
    struct capture *next;
};

/* Held while a capture begins, so that none can begin under captures_record_context(). */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct capture *captures;
HOT_DATA atomic_uint captures_open_count;

/* Translated copies of the driver's lists of dependencies, kept while any capture is open. */
static struct dependency_list {
    struct dependency_list *next;
    CUgraphNode nodes[];
} * dependency_lists;

void captures_use(struct object *used) {
    LOCK_SCOPE(&lock);
    for (const struct capture *capture = captures; capture; capture = capture->next)
        references_add(
            graph_references(capture->graph ? object_handle(capture->graph) : capture->target),
            used);
}

CUresult captures_record_context(CUcontext context, CUevent event) {
    LOCK_SCOPE(&lock);
    return captures ? CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
                    : driver.cuCtxRecordEvent(context, event);
}

CUresult captures_check_unsafe_call(void) {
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
static CUresult begun(CUresult status, CUstream stream, CUgraph target, struct capture *capture) {
    if (status != CUDA_SUCCESS) {
        free(capture);
        return status;
    }
    capture->stream = identity_of(stream);
    capture->target = target;
    CUstreamCaptureStatus state;
    CUgraph graph = NULL;
    if (!target && driver.cuStreamGetCaptureInfo_v2)
        (void)driver.cuStreamGetCaptureInfo_v2(to_driver(stream), &state, NULL, &graph, NULL, NULL);
    capture->graph = graph ? graph_created(graph) : NULL;
    if (stream == CU_STREAM_PER_THREAD) /* any other stream ends with its object */
        (void)driver.cuCtxGetCurrent(&capture->context);
    LL_PREPEND(captures, capture);
    captures_open_count++;
    return status;
}

#define BEGIN(stream, target, call)                                                                \
    LOCK_SCOPE(&lock);                                                                             \
    struct capture *capture = calloc(1, sizeof *capture);                                          \
    return capture ? begun(call, stream, target, capture) : CUDA_ERROR_OUT_OF_MEMORY

CUresult hook_cuStreamBeginCapture(CUstream hStream) {
    BEGIN(hStream, NULL, driver.cuStreamBeginCapture(to_driver(hStream)));
}

CUresult hook_cuStreamBeginCapture_v2(CUstream hStream, CUstreamCaptureMode mode) {
    BEGIN(hStream, NULL, driver.cuStreamBeginCapture_v2(to_driver(hStream), mode));
}

CUresult hook_cuStreamBeginCaptureToGraph(CUstream hStream, CUgraph hGraph,
                                          const CUgraphNode *dependencies,
                                          const CUgraphEdgeData *dependencyData,
                                          size_t numDependencies, CUstreamCaptureMode mode) {
    CLEANUP(scratch_end) struct scratch scratch;
    scratch_start(&scratch);
    dependencies = to_driver_nodes(&scratch, dependencies, numDependencies);
    if (scratch.exhausted)
        return CUDA_ERROR_OUT_OF_MEMORY;
    BEGIN(hStream, hGraph,
          driver.cuStreamBeginCaptureToGraph(to_driver(hStream), to_driver(hGraph), dependencies,
                                             dependencyData, numDependencies, mode));
}

#if CUDA_VERSION >= 13030
static CUresult report_mismatch(void *data, CUgraphNode node, const CUgraphNodeParams *before,
                                const CUgraphNodeParams *after, CUgraphRecaptureStatus status) {
    const struct capture *capture = data;
    const CUgraphNodeParams *given[] = {before, after};
    CUgraphNodeParams copies[COUNT_OF(given)];
    for (size_t i = 0; i < COUNT_OF(given); i++) {
        if (!given[i])
            continue;
        copies[i] = *given[i];
        to_program_CUgraphNodeParams(&copies[i]);
        given[i] = &copies[i];
    }
    return capture->on_mismatch(capture->mismatch_data, to_program(node), given[0], given[1],
                                status);
}

static CUresult begin_again(CUstream stream, CUstreamCaptureMode mode, CUgraph graph,
                            CUgraphRecaptureCallback callback, void *data) {
    BEGIN(stream, graph,
          (capture->on_mismatch = callback, capture->mismatch_data = data,
           driver.cuStreamBeginRecaptureToGraph(to_driver(stream), mode, to_driver(graph),
                                                callback ? report_mismatch : NULL, capture)));
}

CUresult hook_cuStreamBeginRecaptureToGraph(CUstream hStream, CUstreamCaptureMode mode,
                                            CUgraph hGraph, CUgraphRecaptureCallback callbackFunc,
                                            void *userData) {
    CUresult status = begin_again(hStream, mode, hGraph, callbackFunc, userData);
    struct user_objects *user_objects = status == CUDA_SUCCESS ? graph_user_objects(hGraph) : NULL;
    if (user_objects) /* the driver has released them */
        user_objects_clear(user_objects);
    return status;
}
#endif

static CUresult described(CUresult status, const CUstreamCaptureStatus *state, CUgraph *graph,
                          const CUgraphNode **nodes, const size_t *count) {
    if (status != CUDA_SUCCESS || *state != CU_STREAM_CAPTURE_STATUS_ACTIVE || !objects_translated)
        return status;
    if (graph)
        *graph = to_program(*graph);
    if (!nodes || !count || !*count)
        return status;
    struct dependency_list *dependency_list =
        malloc(sizeof *dependency_list + *count * sizeof **nodes);
    if (!dependency_list)
        return CUDA_ERROR_OUT_OF_MEMORY;
    *nodes = memcpy(dependency_list->nodes, *nodes, *count * sizeof **nodes);
    to_program_nodes(dependency_list->nodes, *count);
    LOCK_SCOPE(&lock);
    LL_PREPEND(dependency_lists, dependency_list);
    return status;
}

CUresult hook_cuStreamGetCaptureInfo_v2(CUstream hStream, CUstreamCaptureStatus *captureStatus_out,
                                        cuuint64_t *id_out, CUgraph *graph_out,
                                        const CUgraphNode **dependencies_out,
                                        size_t *numDependencies_out) {
    CUresult status =
        driver.cuStreamGetCaptureInfo_v2(to_driver(hStream), captureStatus_out, id_out, graph_out,
                                         dependencies_out, numDependencies_out);
    return described(status, captureStatus_out, graph_out, dependencies_out, numDependencies_out);
}

CUresult hook_cuStreamGetCaptureInfo_v3(CUstream hStream, CUstreamCaptureStatus *captureStatus_out,
                                        cuuint64_t *id_out, CUgraph *graph_out,
                                        const CUgraphNode **dependencies_out,
                                        const CUgraphEdgeData **edgeData_out,
                                        size_t *numDependencies_out) {
    CUresult status =
        driver.cuStreamGetCaptureInfo_v3(to_driver(hStream), captureStatus_out, id_out, graph_out,
                                         dependencies_out, edgeData_out, numDependencies_out);
    return described(status, captureStatus_out, graph_out, dependencies_out, numDependencies_out);
}

/* Ends the captures of a stream, or else of a context. Their graphs end too, but for `kept`. */
static void end(const void *stream, CUcontext context, CUgraph kept, bool spoiled) {
    if (!captures_open())
        return;
    LOCK_SCOPE(&lock);
    for (struct capture *capture = captures, *next; capture; capture = next) {
        next = capture->next;
        if (stream ? capture->stream != stream : capture->context != context)
            continue;
        if (capture->graph && capture->graph->real != kept)
            object_remove(capture->graph);
        struct object *target = spoiled ? object_find_typed(capture->target, RECORD_GRAPH) : NULL;
        if (target) /* the driver may have destroyed it */
            target->problem = "a graph into which a capture has failed";
        LL_DELETE(captures, capture);
        free(capture);
        captures_open_count--;
    }
    while (!captures && dependency_lists) {
        struct dependency_list *first = dependency_lists;
        dependency_lists = first->next;
        free(first);
    }
}

void captures_end_stream(struct object *stream) {
    end(stream, NULL, NULL, true);
}

void captures_end_thread(void) {
    end(&this_thread, NULL, NULL, true);
}

void captures_end_context(CUcontext context) {
    end(NULL, context, NULL, true);
}

CUresult hook_cuStreamEndCapture(CUstream hStream, CUgraph *phGraph) {
    CUresult status = driver.cuStreamEndCapture(to_driver(hStream), phGraph);
    /* Some failures end the capture too. */
    CUstreamCaptureStatus state = CU_STREAM_CAPTURE_STATUS_NONE;
    if (status != CUDA_SUCCESS)
        (void)driver.cuStreamIsCapturing(to_driver(hStream), &state);
    CUgraph made = status == CUDA_SUCCESS && phGraph ? *phGraph : NULL;
    if (hStream && state == CU_STREAM_CAPTURE_STATUS_NONE)
        end(identity_of(hStream), NULL, made, status != CUDA_SUCCESS);
    if (made)
        *phGraph = to_program(made);
    return status;
}
