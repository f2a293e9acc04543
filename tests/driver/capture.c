#include "tests/driver/capture.h"

struct capture {
    uint64_t id, thread;
    CUstreamCaptureMode mode;
    bool is_invalid;
    struct stream *origin;
    struct graph *graph;
    bool owns_graph; /* until it ends well; never one that the program gave */
    struct recapture recapture;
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

CUresult capture_add(struct stream *stream, CUgraphNodeParams params,
                     struct graph_node **ret_node) {
    REQUIRE(!stream->capture->is_invalid, STREAM_CAPTURE_INVALIDATED);
    struct graph_node *node;
    struct recapture *recapture = &stream->capture->recapture;
    CHECK(recapture->replace ? recapture->replace(recapture, &params, &node)
                             : graph_add_node(stream->capture->graph,
                                              frontier_view(&stream->frontier), &params, &node));
    CUgraphNode handle = node->object.handle;
    frontier_set(&stream->frontier, (struct dependencies){&handle, NULL, 1});
    SET_IF_ASKED(ret_node, node);
    return CUDA_SUCCESS;
}

static void join(struct stream *stream, struct capture *capture) {
    stream->capture = capture;
    LL_PREPEND2(capturing_streams, stream, next_capturing);
}

static void leave(struct stream *stream) {
    stream->capture = NULL;
    frontier_clear(&stream->frontier);
    LL_DELETE2(capturing_streams, stream, next_capturing);
}

CUresult capture_join(struct stream *stream, uint64_t capture_id, const struct frontier *frontier) {
    if (!capture_id)
        return invalidate(stream->capture, CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
    struct capture *capture = capture_with_id(capture_id);
    REQUIRE(capture, INVALID_VALUE);
    if (stream->role == QUEUE_LEGACY)
        return invalidate(capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    if (stream->capture && stream->capture != capture)
        return invalidate(stream->capture, CUDA_ERROR_STREAM_CAPTURE_MERGE);
    if (!stream->capture)
        join(stream, capture);
    frontier_add(&stream->frontier, frontier_view(frontier));
    return CUDA_SUCCESS;
}

void capture_free(struct capture *capture) {
    for (struct stream *stream = capturing_streams, *next; stream; stream = next) {
        next = stream->next_capturing;
        if (stream->capture == capture)
            leave(stream);
    }
    capture->graph->capture = NULL;
    free(capture);
}

static void discard(struct capture *capture) {
    struct graph *unwanted = capture->owns_graph ? capture->graph : NULL;
    capture_free(capture);
    if (unwanted)
        object_destroy(unwanted);
}

void capture_abandon(struct stream *stream) {
    if (stream->capture && stream->capture->origin == stream)
        discard(stream->capture);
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

/* Makes a graph if none is given. */
static CUresult begin(CUstream handle, CUstreamCaptureMode mode, struct graph *graph,
                      struct dependencies dependencies) {
    FIND_STREAM(stream, handle);
    REQUIRE(mode <= CU_STREAM_CAPTURE_MODE_RELAXED, INVALID_VALUE);
    REQUIRE(stream->role != QUEUE_LEGACY, STREAM_CAPTURE_UNSUPPORTED);
    REQUIRE(!stream->capture && !(graph && graph->capture), ILLEGAL_STATE);
    struct capture capture = {.id = new_id(),
                              .thread = thread_id(),
                              .mode = mode,
                              .origin = stream,
                              .graph = graph ? graph : graph_new(stream->object.context),
                              .owns_graph = !graph};
    capture.graph->capture = duplicate(&capture, sizeof capture);
    join(stream, capture.graph->capture);
    frontier_set(&stream->frontier, dependencies);
    return CUDA_SUCCESS;
}

CUresult capture_begin_again(CUstream handle, CUstreamCaptureMode mode, struct graph *graph,
                             struct recapture recapture) {
    CHECK(begin(handle, mode, graph, (struct dependencies){0}));
    graph->capture->recapture = recapture;
    return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture_v2(CUstream stream, CUstreamCaptureMode mode) {
    ENTER();
    return begin(stream, mode, NULL, (struct dependencies){0});
}

CUresult cuStreamBeginCaptureToGraph(CUstream stream, CUgraph handle, const CUgraphNode *nodes,
                                     const CUgraphEdgeData *data, size_t count,
                                     CUstreamCaptureMode mode) {
    ENTER();
    FIND_GRAPH(graph, handle);
    struct dependencies dependencies = {nodes, data, count};
    CHECK(dependencies_check(graph, dependencies));
    return begin(stream, mode, graph, dependencies);
}

static CUresult check_complete(const struct capture *capture) {
    REQUIRE(!capture->is_invalid, STREAM_CAPTURE_INVALIDATED);
    FOR_EACH_CAPTURING(stream) {
        REQUIRE(stream->capture != capture ||
                    frontier_follows(&capture->origin->frontier, &stream->frontier, capture->graph),
                STREAM_CAPTURE_UNJOINED);
    }
    return CUDA_SUCCESS;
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

    CUresult result = check_complete(capture);
    SET_IF_ASKED(ret_graph, result == CUDA_SUCCESS ? capture->graph->object.handle : NULL);
    if (result == CUDA_SUCCESS)
        capture_free(capture);
    else
        discard(capture);
    return result;
}

struct capture_answers {
    CUstreamCaptureStatus *status;
    cuuint64_t *id;
    CUgraph *graph;
    const CUgraphNode **nodes;
    const CUgraphEdgeData **data;
    size_t *count;
};

static CUresult describe(CUstream handle, struct capture_answers answers) {
    FIND_STREAM(stream, handle);
    REQUIRE(answers.status && (answers.nodes || !answers.data), INVALID_VALUE);
    FOR_EACH_CAPTURING(other) {
        REQUIRE(!would_wait_for(stream, other), STREAM_CAPTURE_IMPLICIT);
    }
    if (!stream->capture)
        return ANSWER(answers.status, CU_STREAM_CAPTURE_STATUS_NONE);
    SET_IF_ASKED(answers.id, stream->capture->id);
    if (stream->capture->is_invalid)
        return ANSWER(answers.status, CU_STREAM_CAPTURE_STATUS_INVALIDATED);

    const struct frontier *frontier = &stream->frontier;
    for (size_t i = 0; answers.nodes && !answers.data && i < frontier->count; i++)
        REQUIRE(edge_data_equal(frontier->data[i], (CUgraphEdgeData){0}), LOSSY_QUERY);
    SET_IF_ASKED(answers.graph, stream->capture->graph->object.handle);
    SET_IF_ASKED(answers.nodes, frontier->nodes);
    SET_IF_ASKED(answers.data, frontier->data);
    SET_IF_ASKED(answers.count, frontier->count);
    return ANSWER(answers.status, CU_STREAM_CAPTURE_STATUS_ACTIVE);
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *ret_status) {
    ENTER();
    return describe(stream, (struct capture_answers){.status = ret_status});
}

CUresult cuStreamGetCaptureInfo(CUstream stream, CUstreamCaptureStatus *ret_status,
                                cuuint64_t *ret_id) {
    ENTER();
    return describe(stream, (struct capture_answers){.status = ret_status, .id = ret_id});
}

CUresult cuStreamGetCaptureInfo_v2(CUstream stream, CUstreamCaptureStatus *ret_status,
                                   cuuint64_t *ret_id, CUgraph *ret_graph,
                                   const CUgraphNode **ret_nodes, size_t *ret_count) {
    ENTER();
    return describe(stream, (struct capture_answers){ret_status, ret_id, ret_graph, ret_nodes, NULL,
                                                     ret_count});
}

CUresult cuStreamGetCaptureInfo_v3(CUstream stream, CUstreamCaptureStatus *ret_status,
                                   cuuint64_t *ret_id, CUgraph *ret_graph,
                                   const CUgraphNode **ret_nodes, const CUgraphEdgeData **ret_data,
                                   size_t *ret_count) {
    ENTER();
    return describe(stream, (struct capture_answers){ret_status, ret_id, ret_graph, ret_nodes,
                                                     ret_data, ret_count});
}

static CUresult move_frontier(CUstream handle, struct dependencies dependencies, unsigned flags) {
    FIND_STREAM(stream, handle);
    REQUIRE(flags <= CU_STREAM_SET_CAPTURE_DEPENDENCIES, INVALID_VALUE);
    REQUIRE(stream->capture, ILLEGAL_STATE);
    REQUIRE(!stream->capture->is_invalid, STREAM_CAPTURE_INVALIDATED);
    CHECK(dependencies_check(stream->capture->graph, dependencies));
    if (flags == CU_STREAM_SET_CAPTURE_DEPENDENCIES)
        frontier_set(&stream->frontier, dependencies);
    else
        frontier_add(&stream->frontier, dependencies);
    return CUDA_SUCCESS;
}

CUresult cuStreamUpdateCaptureDependencies(CUstream stream, CUgraphNode *nodes, size_t count,
                                           unsigned flags) {
    ENTER();
    return move_frontier(stream, (struct dependencies){nodes, NULL, count}, flags);
}

CUresult cuStreamUpdateCaptureDependencies_v2(CUstream stream, CUgraphNode *nodes,
                                              const CUgraphEdgeData *data, size_t count,
                                              unsigned flags) {
    ENTER();
    return move_frontier(stream, (struct dependencies){nodes, data, count}, flags);
}
