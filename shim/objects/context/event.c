#include "shim/objects/context/event.h"

#include "common/base/util.h"
#include "hooks.h"
#include "shim/objects/context/context.h"
#include "shim/objects/graphs/deferred.h"
#include "shim/objects/graphs/graph.h"
#include "shim/objects/ipc/ipc.h"

/* Relates the GPU's clock to the wall clock. A context has one, in `extra`, if it has carried
 * times. */
struct anchor {
    CUevent event;
    uint64_t time_ns;
};

CUresult hook_cuEventCreate(CUevent *phEvent, unsigned int Flags) {
    CUresult status = driver.cuEventCreate(phEvent, Flags);
    struct object *context = status ? NULL : context_of_new_object("cuEventCreate");
    if (context) {
        struct object draft = {
            .record = {.type = RECORD_EVENT, .event.flags = Flags},
            .real = *phEvent,
            .owner = context,
        };
        *phEvent = handle_or(object_add(&draft), *phEvent);
    }
    return status;
}

CUresult hook_cuEventDestroy(CUevent hEvent) {
    struct object *event = object_find_typed(hEvent, RECORD_EVENT);
    deferred_finish_if_using(event);
    return OBJECT_DESTROY(event, driver.cuEventDestroy(to_driver(hEvent)));
}

CUresult hook_cuEventDestroy_v2(CUevent hEvent) {
    struct object *event = object_find_typed(hEvent, RECORD_EVENT);
    deferred_finish_if_using(event);
    return OBJECT_DESTROY(event, driver.cuEventDestroy_v2(to_driver(hEvent)));
}

static int64_t ns_of(float milliseconds) {
    return (int64_t)((double)milliseconds * NS_PER_MS);
}

static CUresult completion_time(const struct object *event, int64_t *ret_ns) {
    const struct anchor *anchor = event->owner->extra;
    float since_anchor = 0;
    CUresult status = driver.cuEventElapsedTime(&since_anchor, anchor->event, event->real);
    *ret_ns = status == CUDA_SUCCESS ? (int64_t)anchor->time_ns + ns_of(since_anchor)
                                     : (int64_t)event->record.event.completed_ns;
    bool not_recorded_again = status == CUDA_ERROR_INVALID_HANDLE;
    return not_recorded_again && event->record.event.completed_ns ? CUDA_SUCCESS : status;
}

static CUresult elapsed(CUresult status, float *milliseconds, CUevent first, CUevent second) {
    const struct object *start = object_find_typed(first, RECORD_EVENT);
    const struct object *end = object_find_typed(second, RECORD_EVENT);
    if (status != CUDA_ERROR_INVALID_HANDLE || !milliseconds || !start || !end ||
        start->owner != end->owner || !start->owner->extra)
        return status;
    int64_t start_ns, end_ns;
    status = completion_time(start, &start_ns);
    if (status == CUDA_SUCCESS)
        status = completion_time(end, &end_ns);
    if (status == CUDA_SUCCESS)
        *milliseconds = (float)((double)(end_ns - start_ns) / NS_PER_MS);
    return status;
}

CUresult hook_cuEventElapsedTime(float *pMilliseconds, CUevent hStart, CUevent hEnd) {
    CUresult status = driver.cuEventElapsedTime(pMilliseconds, to_driver(hStart), to_driver(hEnd));
    return elapsed(status, pMilliseconds, hStart, hEnd);
}

CUresult hook_cuEventElapsedTime_v2(float *pMilliseconds, CUevent hStart, CUevent hEnd) {
    CUresult status =
        driver.cuEventElapsedTime_v2(pMilliseconds, to_driver(hStart), to_driver(hEnd));
    return elapsed(status, pMilliseconds, hStart, hEnd);
}

/* The caller destroys anchor->event, even if this fails. */
static int create_anchor(struct anchor *anchor) {
    TRY(DRIVER_CALL(cuEventCreate, &anchor->event, CU_EVENT_DEFAULT));
    TRY(DRIVER_CALL(cuEventRecord, anchor->event, NULL));
    TRY(DRIVER_CALL(cuEventSynchronize, anchor->event));
    anchor->time_ns = realtime_ns();
    return 0;
}

static void destroy_anchor(struct anchor *anchor) {
    if (anchor->event)
        (void)driver.cuEventDestroy_v2(anchor->event);
}

struct timed {
    struct object *event;
    float age_ms;
};

static int compare_ages(const void *a, const void *b) {
    float first = ((const struct timed *)a)->age_ms, second = ((const struct timed *)b)->age_ms;
    return (first > second) - (first < second);
}

int events_note_times(struct object *context) {
    CLEANUP(destroy_anchor) struct anchor now = {0};
    AUTO_FREE struct timed *timed = NULL;
    size_t count = 0, capacity = 0;
    FOR_EACH_CHILD(event, context) {
        if (event->record.type != RECORD_EVENT ||
            (event->record.event.flags & CU_EVENT_DISABLE_TIMING))
            continue;
        if (!now.event)
            TRY(create_anchor(&now));
        TRY(array_reserve(&timed, &capacity, count + 1, sizeof *timed));
        timed[count].event = event;
        CUresult status = driver.cuEventElapsedTime(&timed[count].age_ms, event->real, now.event);
        /* It was never recorded, or last in a stream capture. */
        if (status != CUDA_ERROR_INVALID_HANDLE && status != CUDA_ERROR_CAPTURED_EVENT &&
            status != CUDA_ERROR_INVALID_VALUE)
            TRY(driver_check(status, "cuEventElapsedTime"));
        count += status == CUDA_SUCCESS;
    }

    /* An old event's age is too coarse as a float, so each is measured from its neighbour. */
    if (count)
        qsort(timed, count, sizeof *timed, compare_ages);
    struct anchor later = now;
    for (size_t i = 0; i < count; i++) {
        float gap_ms = 0;
        TRY(DRIVER_CALL(cuEventElapsedTime, &gap_ms, timed[i].event->real, later.event));
        later = (struct anchor){timed[i].event->real, later.time_ns - (uint64_t)ns_of(gap_ms)};
        timed[i].event->record.event.completed_ns = later.time_ns;
    }
    return 0;
}

static int replay_event(struct object *event) {
    struct object *context = event->owner;
    if (event->record.event.completed_ns && !context->extra) {
        context->extra = calloc(1, sizeof(struct anchor));
        TRY(context->extra ? create_anchor(context->extra) : fail_memory());
    }
    CUevent real = NULL;
    TRY(DRIVER_CALL(cuEventCreate, &real, event->record.event.flags));
    return object_set_real(event, real);
}

static void forget_event(struct object *event) {
    ipc_forget(event);
    graphs_note_ended(event);
}

const struct kind event_kind = {.has_handle = true, .replay = replay_event, .forget = forget_event};
