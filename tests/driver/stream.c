#include "tests/driver/stream.h"

#include "tests/driver/capture.h"
#include "tests/driver/pool.h"

#define GREATEST_PRIORITY (-5)

static void stream_finish(void *object) {
    struct stream *stream = object;
    capture_abandon(stream);
    queue_close(stream->queue);
    if (stream->object.kind == KIND_UNNAMED)
        LL_DELETE(stream->object.context->default_streams, stream);
}

static struct stream *stream_new(struct context *context, enum kind kind, enum queue_role role) {
    struct stream *stream = object_new(kind, sizeof *stream, context, stream_finish);
    stream->role = role;
    stream->queue = queue_new(context, role);
    stream->attributes[CU_STREAM_ATTRIBUTE_SYNCHRONIZATION_POLICY].syncPolicy = CU_SYNC_POLICY_AUTO;
    return stream;
}

/* Thread 0 stands for the legacy stream. */
static struct stream *default_stream(struct context *context, uint64_t thread) {
    struct stream *stream;
    LL_SEARCH_SCALAR(context->default_streams, stream, thread, thread);
    if (!stream) {
        stream = stream_new(context, KIND_UNNAMED, thread ? QUEUE_BLOCKING : QUEUE_LEGACY);
        stream->thread = thread;
        LL_PREPEND(context->default_streams, stream);
    }
    return stream;
}

CUresult stream_find(CUstream handle, struct stream **ret_stream) {
    if (!handle)
        handle = per_thread_call ? CU_STREAM_PER_THREAD : CU_STREAM_LEGACY;
    if (handle == CU_STREAM_LEGACY || handle == CU_STREAM_PER_THREAD) {
        FIND_CONTEXT(context, NULL);
        *ret_stream = default_stream(context, handle == CU_STREAM_LEGACY ? 0 : thread_id());
        return CUDA_SUCCESS;
    }
    FIND(stream, stream, KIND_STREAM, handle);
    *ret_stream = stream;
    return context_check(stream->object.context);
}

static CUresult add(struct stream *stream, struct work *work, bool wait) {
    CUresult result = capture_forbid_use_of(stream);
    if (result == CUDA_SUCCESS)
        queue_add(stream->queue, work, wait);
    else
        free(work);
    return result;
}

CUresult stream_submit(struct stream *stream, struct work *work) {
    return add(stream, work, false);
}

CUresult stream_submit_operation(struct stream *stream, CUgraphNodeParams params) {
    if (stream->capture)
        return capture_add(stream, params, NULL);
    CLEANUP(operation_free) struct operation operation = {0};
    CHECK(operation_init(&operation, &params));
    return add(stream, TAKE(operation.work), false);
}

CUresult stream_run(struct stream *stream, struct work *work) {
    const struct context *context = stream->object.context;
    CHECK(add(stream, work, true));
    return context_check(context);
}

static CUresult create(CUstream *ret_handle, unsigned flags, int priority) {
    FIND_CONTEXT(context, NULL);
    REQUIRE(ret_handle && flags <= CU_STREAM_NON_BLOCKING, INVALID_VALUE);
    struct stream *stream =
        stream_new(context, KIND_STREAM, flags ? QUEUE_NON_BLOCKING : QUEUE_BLOCKING);
    stream->attributes[CU_STREAM_ATTRIBUTE_PRIORITY].priority =
        MAX(MIN(priority, 0), GREATEST_PRIORITY);
    return ANSWER(ret_handle, stream->object.handle);
}

CUresult cuStreamCreate(CUstream *ret_handle, unsigned flags) {
    ENTER();
    return create(ret_handle, flags, 0);
}

CUresult cuStreamCreateWithPriority(CUstream *ret_handle, unsigned flags, int priority) {
    ENTER();
    return create(ret_handle, flags, priority);
}

CUresult cuCtxGetStreamPriorityRange(int *ret_least, int *ret_greatest) {
    ENTER_CONTEXT(context);
    SET_IF_ASKED(ret_least, 0);
    SET_IF_ASKED(ret_greatest, GREATEST_PRIORITY);
    return CUDA_SUCCESS;
}

CUresult cuStreamDestroy_v2(CUstream handle) {
    ENTER();
    FIND(stream, stream, KIND_STREAM, handle);
    object_destroy(stream);
    return CUDA_SUCCESS;
}

#define ENTER_STREAM(variable, handle)                                                             \
    ENTER();                                                                                       \
    FIND_STREAM(variable, handle)

CUresult cuStreamSynchronize(CUstream handle) {
    ENTER_STREAM(stream, handle);
    CHECK(capture_forbid_use_of(stream));
    CHECK(capture_forbid_unsafe_call());
    CHECK(stream_run(stream, work_new(NULL, NULL, 0)));
    pools_release_excess();
    return CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream handle) {
    ENTER_STREAM(stream, handle);
    CHECK(capture_forbid_use_of(stream));
    CHECK(capture_forbid_unsafe_call());
    return queue_is_idle(stream->queue) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuStreamGetFlags(CUstream handle, unsigned *ret_flags) {
    ENTER_STREAM(stream, handle);
    return ANSWER(ret_flags, stream->role == QUEUE_NON_BLOCKING ? CU_STREAM_NON_BLOCKING : 0);
}

CUresult cuStreamGetPriority(CUstream handle, int *ret_priority) {
    ENTER_STREAM(stream, handle);
    return ANSWER(ret_priority, stream->attributes[CU_STREAM_ATTRIBUTE_PRIORITY].priority);
}

CUresult cuStreamGetId(CUstream handle, unsigned long long *ret_id) {
    ENTER_STREAM(stream, handle);
    return ANSWER(ret_id, stream->object.id);
}

CUresult cuStreamGetDevice(CUstream handle, CUdevice *ret_device) {
    ENTER_STREAM(stream, handle);
    return ANSWER(ret_device, stream->object.context->device);
}

CUresult cuStreamGetCtx(CUstream handle, CUcontext *ret_context) {
    ENTER_STREAM(stream, handle);
    return ANSWER(ret_context, stream->object.context->object.handle);
}

CUresult cuStreamGetCtx_v2(CUstream handle, CUcontext *ret_context, CUgreenCtx *ret_green) {
    ENTER_STREAM(stream, handle);
    SET_IF_ASKED(ret_context, stream->object.context->object.handle);
    SET_IF_ASKED(ret_green, NULL);
    return CUDA_SUCCESS;
}

static bool is_stream_attribute(CUstreamAttrID id) {
    return id == CU_STREAM_ATTRIBUTE_ACCESS_POLICY_WINDOW ||
           id == CU_STREAM_ATTRIBUTE_SYNCHRONIZATION_POLICY ||
           (id >= CU_STREAM_ATTRIBUTE_PRIORITY && id <= CU_STREAM_ATTRIBUTE_MEM_SYNC_DOMAIN);
}

CUresult cuStreamGetAttribute(CUstream handle, CUstreamAttrID id, CUstreamAttrValue *ret_value) {
    ENTER_STREAM(stream, handle);
    REQUIRE(is_stream_attribute(id), INVALID_VALUE);
    return ANSWER(ret_value, stream->attributes[id]);
}

CUresult cuStreamSetAttribute(CUstream handle, CUstreamAttrID id, const CUstreamAttrValue *value) {
    ENTER_STREAM(stream, handle);
    REQUIRE(value && is_stream_attribute(id), INVALID_VALUE);
    stream->attributes[id] = *value;
    return CUDA_SUCCESS;
}

CUresult cuStreamCopyAttributes(CUstream to_handle, CUstream from_handle) {
    ENTER_STREAM(to, to_handle);
    FIND_STREAM(from, from_handle);
    memmove(to->attributes, from->attributes, sizeof to->attributes);
    return CUDA_SUCCESS;
}
