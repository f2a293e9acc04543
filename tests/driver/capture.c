/* A graph is its work in the order of capture, which respects every dependency. */
#include "tests/driver/capture.h"

struct graph {
    struct object object;
    struct work *works;
};

struct capture {
    uint64_t id, thread;
    CUstreamCaptureMode mode;
    bool is_invalid;
    struct stream *origin;
    struct work *works;
};

static struct stream *capturing_streams;
static _Thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

#define FOR_EACH_CAPTURING(each)                                                                   \
    for (const struct stream *each = capturing_streams; each; each = each->next_capturing)

static CUresult invalidate(struct capture *capture, CUresult status) {
    capture->is_invalid = true;
    return status;
}

static struct capture *capture_with_id(uint64_t id) {
    FOR_EACH_CAPTURING(stream) {
        if (stream->capture->id == id)
            return stream->capture;
    }
    return NULL;
}

static bool rules_out_unsafe_calls(const struct capture *capture) {
    if (thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED)
        return false;
    if (capture->thread == thread_id())
        return capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED;
    return capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
           thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
}

CUresult capture_forbid_unsafe_call(void) {
    CUresult status = CUDA_SUCCESS;
    FOR_EACH_CAPTURING(stream) {
        if (rules_out_unsafe_calls(stream->capture))
            status = invalidate(stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    }
    return status;
}

CUresult capture_forbid_in(const struct context *context) {
    CUresult status = CUDA_SUCCESS;
    FOR_EACH_CAPTURING(stream) {
        if (stream->object.context == context)
            status = invalidate(stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    }
    return status;
}

static bool would_wait_for(const struct stream *stream, const struct stream *capturing) {
    return stream->role == QUEUE_LEGACY && capturing->role == QUEUE_BLOCKING &&
           stream->object.context == capturing->object.context;
}

CUresult capture_forbid_use_of(const struct stream *stream) {
    if (stream->capture)
        return invalidate(stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    CUresult status = CUDA_SUCCESS;
    FOR_EACH_CAPTURING(other) {
        if (would_wait_for(stream, other))
            status = invalidate(other->capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    }
    return status;
}

CUresult capture_forbid_event(uint64_t capture_id) {
    struct capture *capture = capture_with_id(capture_id);
    return capture ? invalidate(capture, CUDA_ERROR_CAPTURED_EVENT) : capture_forbid_unsafe_call();
}

uint64_t capture_id_of(const struct stream *stream) {
    return stream->capture ? stream->capture->id : 0;
}

CUresult capture_add(struct stream *stream, struct work *work) {
    DL_APPEND(stream->capture->works, work);
    return stream->capture->is_invalid ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS;
}

static void join(struct stream *stream, struct capture *capture) {
    stream->capture = capture;
    LL_PREPEND2(capturing_streams, stream, next_capturing);
}

static void leave(struct stream *stream) {
    stream->capture = NULL;
    LL_DELETE2(capturing_streams, stream, next_capturing);
}

CUresult capture_join(struct stream *stream, uint64_t capture_id) {
    struct capture *capture = capture_with_id(capture_id);
    REQUIRE(capture, INVALID_VALUE);
    if (stream->role == QUEUE_LEGACY)
        return invalidate(capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    if (stream->capture && stream->capture != capture)
        return invalidate(stream->capture, CUDA_ERROR_STREAM_CAPTURE_MERGE);
    if (!stream->capture)
        join(stream, capture);
    return CUDA_SUCCESS;
}

static void free_works(struct work *works) {
    struct work *work, *next;
    DL_FOREACH_SAFE(works, work, next) {
        free(work);
    }
}

static void capture_free(struct capture *capture) {
    for (struct stream *stream = capturing_streams, *next; stream; stream = next) {
        next = stream->next_capturing;
        if (stream->capture == capture)
            leave(stream);
    }
    free_works(capture->works);
    free(capture);
}

void capture_abandon(struct stream *stream) {
    if (stream->capture && stream->capture->origin == stream)
        capture_free(stream->capture);
    else if (stream->capture)
        leave(stream);
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    ENTER();
    REQUIRE(mode && *mode <= CU_STREAM_CAPTURE_MODE_RELAXED, INVALID_VALUE);
    CUstreamCaptureMode previous = thread_mode;
    thread_mode = *mode;
    return ANSWER(mode, previous);
}

CUresult cuStreamBeginCapture_v2(CUstream handle, CUstreamCaptureMode mode) {
    ENTER();
    FIND_STREAM(stream, handle);
    REQUIRE(mode <= CU_STREAM_CAPTURE_MODE_RELAXED, INVALID_VALUE);
    REQUIRE(stream->role != QUEUE_LEGACY, STREAM_CAPTURE_UNSUPPORTED);
    REQUIRE(!stream->capture, ILLEGAL_STATE);
    struct capture capture = {
        .id = new_id(), .thread = thread_id(), .mode = mode, .origin = stream};
    join(stream, duplicate(&capture, sizeof capture));
    return CUDA_SUCCESS;
}

static void graph_finish(void *graph) {
    free_works(((struct graph *)graph)->works);
}

static void *graph_new(enum kind kind, struct context *context, struct work *works) {
    struct graph *graph = object_new(kind, sizeof *graph, context, graph_finish);
    graph->works = works;
    return graph->object.handle;
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph *ret_graph) {
    ENTER();
    FIND_STREAM(stream, handle);
    struct capture *capture = stream->capture;
    REQUIRE(capture, ILLEGAL_STATE);
    if (capture->origin != stream)
        return invalidate(capture, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED);
    REQUIRE(capture->mode == CU_STREAM_CAPTURE_MODE_RELAXED || capture->thread == thread_id(),
            STREAM_CAPTURE_WRONG_THREAD);

    bool is_valid = !capture->is_invalid;
    SET_IF_ASKED(ret_graph,
                 is_valid ? graph_new(KIND_GRAPH, stream->object.context, TAKE(capture->works))
                          : NULL);
    capture_free(capture);
    return is_valid ? CUDA_SUCCESS : CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus *ret_status) {
    ENTER();
    FIND_STREAM(stream, handle);
    FOR_EACH_CAPTURING(other) {
        REQUIRE(!would_wait_for(stream, other), STREAM_CAPTURE_IMPLICIT);
    }
    if (!stream->capture)
        return ANSWER(ret_status, CU_STREAM_CAPTURE_STATUS_NONE);
    return ANSWER(ret_status, stream->capture->is_invalid ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                                          : CU_STREAM_CAPTURE_STATUS_ACTIVE);
}

static struct work *copy_works(const struct work *works) {
    struct work *copies = NULL;
    for (const struct work *work = works; work; work = work->next) {
        struct work *copy = work_new(work->run, work->payload, work->payload_size);
        DL_APPEND(copies, copy);
    }
    return copies;
}

CUresult cuGraphCreate(CUgraph *ret_handle, unsigned flags) {
    ENTER_CONTEXT(context);
    REQUIRE(flags == 0, INVALID_VALUE);
    return ANSWER(ret_handle, graph_new(KIND_GRAPH, context, NULL));
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *ret_handle, CUgraph handle,
                                     unsigned long long flags) {
    ENTER_CONTEXT(context);
    FIND(graph, graph, KIND_GRAPH, handle);
    REQUIRE(flags < 2 * CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY, INVALID_VALUE);
    return ANSWER(ret_handle, graph_new(KIND_GRAPH_EXEC, context, copy_works(graph->works)));
}

CUresult cuGraphLaunch(CUgraphExec handle, CUstream stream_handle) {
    ENTER();
    FIND(graph, graph, KIND_GRAPH_EXEC, handle);
    struct work *works = copy_works(graph->works), *work, *next;
    DL_FOREACH_SAFE(works, work, next) {
        /* Submitting can wait, so the stream is found anew each time. */
        struct stream *stream;
        CUresult result = stream_find(stream_handle, &stream);
        if (result == CUDA_SUCCESS)
            result = stream_submit(stream, TAKE(work));
        if (result != CUDA_SUCCESS) {
            free_works(work ? work : next);
            return result;
        }
    }
    return CUDA_SUCCESS;
}

static CUresult destroy(enum kind kind, const void *handle) {
    FIND(graph, graph, kind, handle);
    object_destroy(graph);
    return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph handle) {
    ENTER();
    return destroy(KIND_GRAPH, handle);
}

CUresult cuGraphExecDestroy(CUgraphExec handle) {
    ENTER();
    return destroy(KIND_GRAPH_EXEC, handle);
}
