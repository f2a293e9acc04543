#include "tests/driver/event.h"

#include "tests/driver/capture.h"
#include "tests/driver/ipc_event.h"
#include "tests/driver/pool.h"

struct event {
    struct object object;
    unsigned flags;
    uint64_t recording; /* the id of the latest, or 0 */
    struct mark mark;
    uint64_t time_ns;
    uint64_t capture_id; /* if that recording was captured */
    struct frontier frontier;
    struct ipc_event *shared; /* once it is exported or opened; it then stands in for the mark */
};

/* The event may be destroyed or recorded again before this runs. */
struct stamp {
    CUevent handle;
    uint64_t recording;
};

#define ENTER_EVENT(variable, handle)                                                              \
    ENTER();                                                                                       \
    FIND(event, variable, KIND_EVENT, handle);                                                     \
    CHECK(context_check((variable)->object.context))

static void event_finish(void *object) {
    struct event *event = object;
    frontier_clear(&event->frontier);
    if (event->shared)
        ipc_event_close(event->shared);
}

CUresult cuEventCreate(CUevent *ret_handle, unsigned flags) {
    ENTER_CONTEXT(context);
    REQUIRE(ret_handle && flags < 2 * CU_EVENT_INTERPROCESS, INVALID_VALUE);
    REQUIRE(!(flags & CU_EVENT_INTERPROCESS) || flags & CU_EVENT_DISABLE_TIMING, INVALID_VALUE);
    struct event *event = object_new(KIND_EVENT, sizeof *event, context, event_finish);
    event->flags = flags;
    return ANSWER(ret_handle, event->object.handle);
}

CUresult cuEventDestroy_v2(CUevent handle) {
    ENTER();
    FIND(event, event, KIND_EVENT, handle);
    object_destroy(event);
    return CUDA_SUCCESS;
}

static struct event *find_stamped(const struct stamp *stamp) {
    struct event *event = object_find(KIND_EVENT, stamp->handle);
    return event && event->recording == stamp->recording ? event : NULL;
}

static CUresult run_stamp(const void *stamp, struct context *context) {
    (void)context;
    LOCK_SCOPE(&driver_lock);
    struct event *event = find_stamped(stamp);
    if (event)
        event->time_ns = monotonic_ns();
    return CUDA_SUCCESS;
}

void event_queue_record(struct event *event, struct queue *queue) {
    event->recording = new_id();
    event->capture_id = 0;
    struct stamp stamp = {event->object.handle, event->recording};
    queue_append(queue, event->shared ? ipc_event_record(event->shared)
                                      : work_new(run_stamp, &stamp, sizeof stamp));
    event->mark = mark_of_queue(queue);
}

void event_queue_wait(const struct event *event, struct queue *queue) {
    queue_append(queue, event->shared ? ipc_event_wait(event->shared) : work_after(event->mark));
}

static CUresult record(struct event *event, CUstream stream_handle, bool is_external) {
    FIND_STREAM(stream, stream_handle);
    REQUIRE(stream->object.context == event->object.context, INVALID_HANDLE);
    if (is_external) {
        REQUIRE(stream->capture, ILLEGAL_STATE);
        return capture_add(stream, params_of_record(event->object.handle), NULL);
    }
    if (stream->capture) {
        event->recording = new_id();
        event->capture_id = capture_id_of(stream);
        frontier_set(&event->frontier, frontier_view(&stream->frontier));
        return CUDA_SUCCESS;
    }
    CHECK(capture_forbid_use_of(stream));
    event_queue_record(event, stream->queue);
    queue_wait_for_room(stream->queue);
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent handle, CUstream stream) {
    ENTER_EVENT(event, handle);
    return record(event, stream, false);
}

CUresult cuEventRecordWithFlags(CUevent handle, CUstream stream, unsigned flags) {
    ENTER_EVENT(event, handle);
    REQUIRE(flags <= CU_EVENT_RECORD_EXTERNAL, INVALID_VALUE);
    return record(event, stream, flags == CU_EVENT_RECORD_EXTERNAL);
}

CUresult cuCtxRecordEvent(CUcontext context_handle, CUevent handle) {
    ENTER_EVENT(event, handle);
    FIND_CONTEXT(context, context_handle);
    REQUIRE(context == event->object.context, INVALID_HANDLE);
    CHECK(capture_forbid_in(context));
    REQUIRE(!event->shared, NOT_SUPPORTED);
    event->recording = new_id();
    event->capture_id = 0;
    event->mark = mark_of_context(context);
    event->time_ns = monotonic_ns();
    return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent handle) {
    ENTER_EVENT(event, handle);
    CHECK(capture_forbid_event(event->capture_id));
    bool is_done = event->shared ? ipc_event_is_done(event->shared) : mark_is_reached(event->mark);
    return is_done ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuEventSynchronize(CUevent handle) {
    ENTER_EVENT(event, handle);
    CHECK(capture_forbid_event(event->capture_id));
    struct context *context = event->object.context;
    if (event->shared)
        ipc_event_synchronise(event->shared, context);
    else
        mark_wait(event->mark);
    pools_release_excess();
    return context_check(context);
}

static bool is_timed(const struct event *event) {
    return event->recording && !(event->flags & CU_EVENT_DISABLE_TIMING);
}

CUresult cuEventElapsedTime_v2(float *ret_ms, CUevent start_handle, CUevent end_handle) {
    ENTER_EVENT(start, start_handle);
    FIND(event, end, KIND_EVENT, end_handle);
    REQUIRE(!start->capture_id && !end->capture_id, INVALID_VALUE);
    REQUIRE(is_timed(start) && is_timed(end) && start->object.context == end->object.context,
            INVALID_HANDLE);
    REQUIRE(mark_is_reached(start->mark) && mark_is_reached(end->mark), NOT_READY);
    return ANSWER(ret_ms, (float)(int64_t)(end->time_ns - start->time_ns) / (float)NS_PER_MS);
}

CUresult cuStreamWaitEvent(CUstream stream_handle, CUevent handle, unsigned flags) {
    ENTER_EVENT(event, handle);
    FIND_STREAM(stream, stream_handle);
    REQUIRE(flags <= CU_EVENT_WAIT_EXTERNAL, INVALID_VALUE);
    if (flags == CU_EVENT_WAIT_EXTERNAL) {
        REQUIRE(stream->capture, ILLEGAL_STATE);
        return capture_add(stream, params_of_wait(handle), NULL);
    }
    if (stream->capture || event->capture_id)
        return event->recording ? capture_join(stream, event->capture_id, &event->frontier)
                                : CUDA_SUCCESS;
    CHECK(capture_forbid_use_of(stream));
    event_queue_wait(event, stream->queue);
    queue_wait_for_room(stream->queue);
    return CUDA_SUCCESS;
}

CUresult cuIpcGetEventHandle(CUipcEventHandle *ret_handle, CUevent handle) {
    ENTER_EVENT(event, handle);
    REQUIRE(ret_handle, INVALID_VALUE);
    REQUIRE(event->flags & CU_EVENT_INTERPROCESS, INVALID_HANDLE);
    if (!event->shared)
        CHECK(ipc_event_export(event->object.context, event->mark, &event->shared));
    return ipc_event_handle(event->shared, ret_handle);
}

CUresult cuIpcOpenEventHandle(CUevent *ret_handle, CUipcEventHandle handle) {
    ENTER_CONTEXT(context);
    REQUIRE(ret_handle, INVALID_VALUE);
    struct ipc_event *shared;
    CHECK(ipc_event_open(handle, &shared));
    struct event *event = object_new(KIND_EVENT, sizeof *event, context, event_finish);
    event->flags = CU_EVENT_INTERPROCESS | CU_EVENT_DISABLE_TIMING;
    event->shared = shared;
    return ANSWER(ret_handle, event->object.handle);
}
