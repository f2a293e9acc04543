#include "shim/objects/context/context.h"

#include "common/base/util.h"
#include "hooks.h"
#include "shim/core/blockers.h"
#include "shim/core/heap_fragmentation.h"
#include "shim/core/settings.h"
#include "shim/objects/context/context_stack.h"
#include "shim/objects/context/context_storage.h"
#include "shim/objects/context/event.h"
#include "shim/objects/context/stream_capture.h"
#include "shim/objects/graphs/graph.h"
#include "shim/objects/memory/host_vmm.h"
#include "shim/objects/memory/lease.h"
#include "shim/objects/memory/stream_pool.h"

#define POLL_NS 20000

pthread_mutex_t context_lifetime_lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static struct object *primaries[DEVICES_MAX];
_Atomic uint64_t context_devices;

struct object *context_current(void) {
    CUcontext real = NULL;
    struct object *object = driver.cuCtxGetCurrent(&real) ? NULL : object_of_real(real);
    return object && object->record.type == RECORD_CONTEXT ? object : NULL;
}

struct object *context_or_current(CUcontext handle) {
    return handle ? object_find_typed(handle, RECORD_CONTEXT) : context_current();
}

struct object *context_of_new_object(const char *call) {
    struct object *context = context_current();
    if (!context)
        blocker_note(BLOCKER_UNSEEN_OBJECT, call);
    return context;
}

static bool primary_is_active(CUdevice device) {
    unsigned flags;
    int active = 1; /* if the driver cannot say, its objects must not be dropped */
    (void)driver.cuDevicePrimaryCtxGetState(device, &flags, &active);
    return active;
}

bool context_is_active(const struct object *object) {
    const struct record *record = &object->record;
    return record->type == RECORD_CONTEXT && !object->torn_down &&
           (!record->context.primary || primary_is_active((CUdevice)record->context.device));
}

static void keep_if_active(struct object *object, void *found) {
    if (!*(struct object **)found && context_is_active(object))
        *(struct object **)found = object;
}

struct object *context_any(void) {
    struct object *context = context_current();
    if (context && context_is_active(context))
        return context;
    context = NULL;
    objects_visit(keep_if_active, &context);
    return context;
}

/* The count is read while the program runs, without the lifetime lock. */
static void add_retains(struct object *context, int change) {
    __atomic_add_fetch(&context->record.context.retains, change, __ATOMIC_RELAXED);
}

bool context_is_held(const struct object *context) {
    return !context->record.context.primary ||
           __atomic_load_n(&context->record.context.retains, __ATOMIC_RELAXED) > 0;
}

static CUdevice noted(CUdevice device) {
    if (device >= 0 && device < DEVICES_MAX)
        context_devices |= 1ULL << device;
    return device;
}

static struct object *primary_of(CUdevice device) {
    return device >= 0 && device < DEVICES_MAX ? primaries[device] : NULL;
}

CUresult hook_cuDevicePrimaryCtxRetain(CUcontext *pctx, CUdevice dev) {
    LOCK_SCOPE(&context_lifetime_lock);
    bool is_new = *settings()->pool && !primary_is_active(dev);
    CUresult status = driver.cuDevicePrimaryCtxRetain(pctx, noted(dev));
    if (status != CUDA_SUCCESS || dev >= DEVICES_MAX)
        return status;
    if (!primaries[dev])
        primaries[dev] = object_add(&(struct object){
            .record = {.type = RECORD_CONTEXT, .context = {.device = dev, .primary = true}},
            .real = *pctx,
        });
    if (primaries[dev])
        add_retains(primaries[dev], 1);
    if (is_new)
        context_on_created(primaries[dev]);
    host_vmm_register_again();
    *pctx = handle_or(primaries[dev], *pctx);
    return status;
}

static void end_untracked(const struct object *context) {
    blockers_end_context(context->real);
    captures_end_context(context->real);
    graphs_outlive_context();
    pools_end_context(context->real);
}

static CUresult end_primary(CUresult (*call)(CUdevice), CUdevice device, bool releases) {
    LOCK_SCOPE(&context_lifetime_lock);
    struct object *context = primary_of(device);
    if (!releases || !context || context->record.context.retains <= 1)
        lease_await();
    CUresult status = call(device);
    if (status != CUDA_SUCCESS || !context)
        return status;
    if (releases && context->record.context.retains)
        add_retains(context, -1);
    if (!releases || !primary_is_active(device)) {
        end_untracked(context);
        object_empty(context);
        context->first_id = 0;
        free(atomic_exchange(&context->extra, NULL));
        host_vmm_register_again();
    }
    return status;
}

CUresult hook_cuDevicePrimaryCtxRelease(CUdevice dev) {
    return end_primary(driver.cuDevicePrimaryCtxRelease, dev, true);
}

CUresult hook_cuDevicePrimaryCtxRelease_v2(CUdevice dev) {
    return end_primary(driver.cuDevicePrimaryCtxRelease_v2, dev, true);
}

CUresult hook_cuDevicePrimaryCtxReset(CUdevice dev) {
    return end_primary(driver.cuDevicePrimaryCtxReset, dev, false);
}

CUresult hook_cuDevicePrimaryCtxReset_v2(CUdevice dev) {
    return end_primary(driver.cuDevicePrimaryCtxReset_v2, dev, false);
}

static CUresult created(CUresult status, CUcontext *context, CUdevice device, bool restricted) {
    if (status != CUDA_SUCCESS)
        return status;
    struct object *object = object_add(&(struct object){
        .record = {.type = RECORD_CONTEXT, .context.device = device},
        .real = *context,
        .problem = restricted ? "a context with an execution affinity or a graphics queue" : NULL,
    });
    CUcontext real = *context;
    *context = handle_or(object, real);
    context_stack_pushed(*context, real);
    context_on_created(object);
    host_vmm_register_again();
    return status;
}

CUresult hook_cuCtxCreate_v2(CUcontext *pctx, unsigned int flags, CUdevice dev) {
    return created(driver.cuCtxCreate_v2(pctx, flags, noted(dev)), pctx, dev, false);
}

CUresult hook_cuCtxCreate_v3(CUcontext *pctx, CUexecAffinityParam *paramsArray, int numParams,
                             unsigned int flags, CUdevice dev) {
    return created(driver.cuCtxCreate_v3(pctx, paramsArray, numParams, flags, noted(dev)), pctx,
                   dev, numParams > 0);
}

CUresult hook_cuCtxCreate_v4(CUcontext *pctx, CUctxCreateParams *ctxCreateParams,
                             unsigned int flags, CUdevice dev) {
    bool restricted = ctxCreateParams &&
                      (ctxCreateParams->numExecAffinityParams > 0 || ctxCreateParams->cigParams);
    return created(driver.cuCtxCreate_v4(pctx, ctxCreateParams, flags, noted(dev)), pctx, dev,
                   restricted);
}

static void end_created(struct object *context) {
    end_untracked(context);
    object_remove(context);
    host_vmm_register_again();
}

static CUresult destroy(CUresult (*call)(CUcontext), CUcontext handle) {
    LOCK_SCOPE(&context_lifetime_lock);
    struct object *context = object_find_typed(handle, RECORD_CONTEXT);
    bool was_current = context && context == context_current();
    lease_await();
    CUresult status = call(to_driver(handle));
    if (status != CUDA_SUCCESS || !context || context->record.context.primary)
        return status;
    if (was_current)
        context_stack_popped();
    end_created(context);
    return status;
}

CUresult hook_cuCtxDestroy(CUcontext ctx) {
    return destroy(driver.cuCtxDestroy, ctx);
}

CUresult hook_cuCtxDestroy_v2(CUcontext ctx) {
    return destroy(driver.cuCtxDestroy_v2, ctx);
}

/* This destroys the context unless it was attached to, which already rules replay out. */
CUresult hook_cuCtxDetach(CUcontext ctx) {
    LOCK_SCOPE(&context_lifetime_lock);
    struct object *context = object_find_typed(ctx, RECORD_CONTEXT);
    lease_await();
    CUresult status = driver.cuCtxDetach(to_driver(ctx));
    if (status != CUDA_SUCCESS || !context || context == context_current())
        return status;
    context_stack_popped();
    end_created(context);
    return status;
}

CUresult hook_cuCtxSetLimit(CUlimit limit, size_t value) {
    CUresult status = driver.cuCtxSetLimit(limit, value);
    struct object *context = status ? NULL : context_of_new_object("cuCtxSetLimit");
    if (context)
        object_set(&(struct object){
            .record = {.type = RECORD_LIMIT, .setting = {.key = limit, .value = value}},
            .owner = context,
        });
    return status;
}

CUresult hook_cuCtxGetId(CUcontext ctx, unsigned long long *ctxId) {
    CUresult status = driver.cuCtxGetId(to_driver(ctx), ctxId);
    struct object *context = status ? NULL : context_or_current(ctx);
    if (context)
        object_keep_first_id(context, ctxId);
    return status;
}

static CUresult wait_for_event(CUevent event, uint64_t deadline_ns) {
    if (!deadline_ns)
        return driver.cuEventSynchronize(event);
    for (uint64_t pause_ns = POLL_NS;; pause_ns = MIN(2 * pause_ns, NS_PER_MS)) {
        CUresult status = driver.cuEventQuery(event);
        if (status != CUDA_ERROR_NOT_READY || monotonic_ns() >= deadline_ns)
            return status;
        sleep_ns(pause_ns);
    }
}

/* cuCtxSynchronize has no deadline, and would spoil a capture that began beside it. */
static CUresult wait_in_current(CUcontext context, uint64_t deadline_ns) {
    if (!driver.cuCtxRecordEvent)
        return captures_open() ? CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED : driver.cuCtxSynchronize();
    CUevent event;
    CUresult status = driver.cuEventCreate(&event, CU_EVENT_DISABLE_TIMING);
    if (status != CUDA_SUCCESS)
        return status;
    status = captures_record_context(context, event);
    if (status == CUDA_SUCCESS)
        status = wait_for_event(event, deadline_ns);
    (void)driver.cuEventDestroy_v2(event);
    return status;
}

CUresult context_wait(struct object *context, uint64_t deadline_ns) {
    CUresult status = driver.cuCtxPushCurrent_v2(context->real);
    if (status != CUDA_SUCCESS)
        return status;
    RELAXED_SCOPE();
    status = wait_in_current(context->real, deadline_ns);
    CUcontext popped;
    (void)driver.cuCtxPopCurrent_v2(&popped);
    return status;
}

static int read_settings(struct record *record) {
    unsigned flags = 0;
    CUfunc_cache cache = 0;
    CUsharedconfig shared = 0;
    TRY(DRIVER_CALL(cuCtxGetFlags, &flags));
    TRY(DRIVER_CALL(cuCtxGetCacheConfig, &cache));
    TRY(DRIVER_CALL(cuCtxGetSharedMemConfig, &shared));
    record->context.flags = flags;
    record->context.cache_config = cache;
    record->context.shared_config = shared;
    return 0;
}

static int freeze_context(struct object *context) {
    TRY(read_settings(&context->record));
    return events_note_times(context);
}

int context_tear_down(struct object *context) {
    const struct record *record = &context->record;
    context_storage_withhold(true);
    int result = record->context.primary
                     ? DRIVER_CALL(cuDevicePrimaryCtxReset_v2, (CUdevice)record->context.device)
                     : DRIVER_CALL(cuCtxDestroy_v2, context->real);
    context_storage_withhold(false);
    TRY(result);
    heap_holes_note();
    object_tear_down(context);
    free(atomic_exchange(&context->extra, NULL));
    return 0;
}

/* A reset keeps the count of retains, but only another retain makes the context again. */
static int replay_primary(struct object *context) {
    const struct record *record = &context->record;
    CUdevice device = (CUdevice)record->context.device;
    CUcontext real = NULL;
    TRY(DRIVER_CALL(cuDevicePrimaryCtxSetFlags_v2, device,
                    record->context.flags & ~(unsigned)CU_CTX_MAP_HOST));
    TRY(DRIVER_CALL(cuDevicePrimaryCtxRetain, &real, device));
    TRY(object_set_real(context, real));
    if (primaries[device])
        return DRIVER_CALL(cuDevicePrimaryCtxRelease_v2, device);
    primaries[device] = context;
    for (uint64_t i = 1; i < record->context.retains; i++)
        TRY(DRIVER_CALL(cuDevicePrimaryCtxRetain, &real, device));
    return 0;
}

static int replay_created(struct object *context) {
    CUcontext real = NULL;
    TRY(DRIVER_CALL(cuCtxCreate_v2, &real, context->record.context.flags,
                    (CUdevice)context->record.context.device));
    TRY(object_set_real(context, real));
    return DRIVER_CALL(cuCtxPopCurrent_v2, &real);
}

atomic_bool contexts_replayed;

static int replay_context(struct object *context) {
    contexts_replayed = true;
    const struct record *wanted = &context->record;
    if (wanted->context.device >= DEVICES_MAX)
        return fail(OUTCOME_DAMAGED, "the log has a context on no possible device");
    context_devices |= 1ULL << wanted->context.device;
    TRY(wanted->context.primary ? replay_primary(context) : replay_created(context));
    TRY(DRIVER_CALL(cuCtxSetCurrent, context->real));

    struct record fresh;
    TRY(read_settings(&fresh));
    if (fresh.context.flags != wanted->context.flags)
        TRY(DRIVER_CALL(cuCtxSetFlags, wanted->context.flags & ~(unsigned)CU_CTX_MAP_HOST));
    if (fresh.context.cache_config != wanted->context.cache_config)
        TRY(DRIVER_CALL(cuCtxSetCacheConfig, wanted->context.cache_config));
    if (fresh.context.shared_config != wanted->context.shared_config)
        TRY(DRIVER_CALL(cuCtxSetSharedMemConfig, wanted->context.shared_config));
    return context_storage_replay(context);
}

static int replay_limit(struct object *limit) {
    return DRIVER_CALL(cuCtxSetLimit, limit->record.setting.key, limit->record.setting.value);
}

const struct kind context_kind = {
    .has_handle = true, .freeze = freeze_context, .replay = replay_context};
const struct kind limit_kind = {.replay = replay_limit};
