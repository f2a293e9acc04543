#include "shim/objects/memory/stream_pool.h"

#include <utlist.h>

#include "common/base/util.h"
#include "hooks.h"
#include "shim/core/blockers.h"
#include "shim/objects/call_observers.h"
#include "shim/objects/context/context.h"
#include "shim/objects/context/stream_capture.h"
#include "shim/objects/ipc/descriptor.h"
#include "shim/objects/ipc/ipc.h"
#include "shim/objects/memory/allocation.h"
#include "shim/objects/memory/free_list.h"
#include "shim/objects/memory/suballocator.h"

/* A free block fits only a request of its own size, so the free list outgrows what the driver's
 * pool would hold. It is kept to a multiple of the most that was in use, and leaves a part of the
 * card free. */
#define FREE_LIST_PER_USED_BYTE 4
#define FREE_LIST_BASE_BYTES (64 * MIB)
#define FREE_PART_OF_CARD 16
#define DRAIN_MS_MAX 10000

struct pool_state {
    struct object *pool;
    struct free_list free_list;
    uint64_t used, used_high, peak; /* the program can reset the second */
    uint64_t footprint, reserved_high;
    struct pool_state *next;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct pool_state *pools;
static atomic_bool over_threshold; /* some pool has free blocks to release at the next wait */

static struct object *pool_of(CUmemoryPool handle) {
    return object_find_typed(handle, RECORD_POOL);
}

static bool give_state(struct object *pool) {
    struct pool_state *state = calloc(1, sizeof *state);
    if (state) {
        state->pool = pool;
        LL_PREPEND(pools, state);
    }
    pool->extra = state;
    return state != NULL;
}

static struct object *log_pool(CUmemoryPool real, CUdevice device, uint64_t flags) {
    LOCK_SCOPE(&lock);
    struct object *pool = object_of_real(real);
    if (pool && pool->record.type == RECORD_POOL)
        return pool;
    pool = object_claim(RECORD_POOL, real, NULL);
    if (pool && !give_state(pool)) {
        blocker_note(BLOCKER_NO_MEMORY, "pool");
        object_remove(TAKE(pool));
    }
    if (pool) {
        pool->record.pool.device = (uint64_t)device;
        pool->record.pool.flags = flags;
    }
    return pool;
}

/* NULL if the pool is left to the driver. */
static struct object *pool_of_device(CUmemoryPool real, CUdevice device) {
    struct object *known = object_of_real(real);
    if (known && known->record.type == RECORD_POOL)
        return known;
    CUmemoryPool usual = NULL;
    (void)driver.cuDeviceGetDefaultMemPool(&usual, device);
    return real == usual && device < DEVICES_MAX ? log_pool(real, device, POOL_DEFAULT) : NULL;
}

void note_cuDeviceGetDefaultMemPool(CUmemoryPool *pool_out, CUdevice dev) {
    pool_of_device(to_driver(*pool_out), dev);
}

void note_cuDeviceGetMemPool(CUmemoryPool *pool, CUdevice dev) {
    pool_of_device(to_driver(*pool), dev);
}

void note_cuMemGetDefaultMemPool(CUmemoryPool *pool_out, CUmemLocation *location) {
    if (location->type == CU_MEM_LOCATION_TYPE_DEVICE)
        pool_of_device(to_driver(*pool_out), location->id);
}

void note_cuMemGetMemPool(CUmemoryPool *pool, CUmemLocation *location) {
    note_cuMemGetDefaultMemPool(pool, location);
}

/* After the cap, and into the reserved bytes, to which newer drivers give meanings. */
static bool asks_for_more(const CUmemPoolProps *properties) {
    static const CUmemPoolProps none;
    const size_t start = offsetof(CUmemPoolProps, maxSize) + sizeof none.maxSize;
    return memcmp((const char *)properties + start, &none, sizeof none - start) != 0;
}

static void log_created(CUmemoryPool *pool, const CUmemPoolProps *properties, uint64_t flags) {
    bool is_ordinary = properties->allocType == CU_MEM_ALLOCATION_TYPE_PINNED &&
                       properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE &&
                       properties->location.id < DEVICES_MAX &&
                       exports_are_ours(properties->handleTypes) && !asks_for_more(properties);
    flags |= round_up(properties->maxSize, POOL_CAP_UNIT) | /* as the driver rounds it */
             (properties->handleTypes ? POOL_EXPORTABLE : 0);
    struct object *object = is_ordinary ? log_pool(*pool, properties->location.id, flags) : NULL;
    *pool = object ? object_handle(object) : to_program(*pool);
    if (!object)
        blocker_add(BLOCKER_POOL, (uintptr_t)*pool, "cuMemPoolCreate");
}

void note_cuMemPoolCreate(CUmemoryPool *pool, const CUmemPoolProps *poolProps) {
    log_created(pool, poolProps, 0);
}

static uint64_t cap_in(uint64_t flags) {
    return flags - flags % POOL_CAP_UNIT;
}

static CUmemPoolProps properties_of(CUdevice device, uint64_t flags) {
    return (CUmemPoolProps){
        .allocType = CU_MEM_ALLOCATION_TYPE_PINNED,
        .handleTypes = flags & POOL_EXPORTABLE ? CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR : 0,
        .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device},
        .maxSize = cap_in(flags)};
}

bool pool_is(CUmemoryPool pool, uint64_t flag) {
    return pool_of(pool) && pool_of(pool)->record.pool.flags & flag;
}

CUresult pool_create_imported(CUmemoryPool *ret_pool) {
    const struct object *context = context_current();
    CUmemPoolProps properties =
        properties_of(context ? (CUdevice)context->record.context.device : 0, 0);
    CUresult status = driver.cuMemPoolCreate(ret_pool, &properties);
    if (status == CUDA_SUCCESS)
        log_created(ret_pool, &properties, POOL_IMPORTED);
    return status;
}

static uint64_t reserved_by(const struct pool_state *state) {
    return state->footprint + state->free_list.bytes;
}

static void trim(struct pool_state *state, uint64_t keep) {
    RELAXED_SCOPE();
    free_list_trim(&state->free_list, keep - MIN(keep, state->footprint));
}

static void trim_for(struct pool_state *state, uint64_t size) {
    size_t free_bytes, total;
    free_list_trim(&state->free_list, FREE_LIST_PER_USED_BYTE * state->peak + FREE_LIST_BASE_BYTES);
    if (size >= GRANULE && state->free_list.bytes && !driver.cuMemGetInfo_v2(&free_bytes, &total) &&
        free_bytes < size + total / FREE_PART_OF_CARD)
        free_list_trim(&state->free_list, 0);
}

static void count_in(struct pool_state *state, uint64_t size) {
    state->used += size;
    state->footprint += suballocator_footprint(size);
    state->used_high = MAX(state->used_high, state->used);
    state->peak = MAX(state->peak, state->used);
    state->reserved_high = MAX(state->reserved_high, reserved_by(state));
}

static struct object *take_free_block(struct pool_state *state, size_t size,
                                      const struct stream_ref *ref) {
    LOCK_SCOPE(&lock);
    RELAXED_SCOPE();
    struct object *block = size <= arena_size ? free_list_take(&state->free_list, size, ref) : NULL;
    if (!block)
        trim_for(state, size);
    return block;
}

static bool exceeds_cap(const struct object *pool, size_t size) {
    LOCK_SCOPE(&lock);
    uint64_t cap = cap_in(pool->record.pool.flags);
    return cap && size > cap - MIN(cap, ((const struct pool_state *)pool->extra)->used);
}

static CUresult allocate(struct object *pool, size_t size, const struct stream_ref *ref,
                         CUdeviceptr *ret_address) {
    *ret_address = 0;
    if (pool->record.pool.flags & POOL_IMPORTED)
        return CUDA_ERROR_NOT_PERMITTED;
    if (exceeds_cap(pool, size))
        return CUDA_ERROR_OUT_OF_MEMORY;
    struct object *block = take_free_block(pool->extra, size, ref);
    CUresult status =
        block ? allocation_reissue(block, size)
              : allocation_create(pool, (CUdevice)pool->record.pool.device, size, &block);
    *ret_address = status ? 0 : block->record.handle;
    LOCK_SCOPE(&lock);
    if (status == CUDA_SUCCESS)
        count_in(pool->extra, size);
    return status;
}

/* Whether the arena can serve the call. Otherwise the driver does, and gives any error. */
static bool is_for_arena(const CUdeviceptr *address, size_t size, CUstream stream,
                         struct stream_ref *ret_ref) {
    CUstreamCaptureStatus capturing = CU_STREAM_CAPTURE_STATUS_NONE;
    return address && size && driver.cuStreamGetId &&
           (!captures_open() || (!driver.cuStreamIsCapturing(stream, &capturing) && !capturing)) &&
           stream_ref_of(stream, ret_ref) == CUDA_SUCCESS && object_of_real(ret_ref->context) &&
           arena_open();
}

static CUresult left_to_driver(CUresult status, const CUdeviceptr *address, CUstream stream) {
    CUstreamCaptureStatus capturing = CU_STREAM_CAPTURE_STATUS_NONE;
    if (status != CUDA_SUCCESS || !address || !*address)
        return status;
    (void)driver.cuStreamIsCapturing(stream, &capturing);
    if (capturing)
        blocker_note(BLOCKER_GRAPH_MEMORY, "cuMemAllocAsync in a stream capture");
    else
        blocker_add(BLOCKER_POOL_BLOCK, *address, "cuMemAllocAsync");
    return status;
}

CUresult hook_cuMemAllocAsync(CUdeviceptr *dptr, size_t bytesize, CUstream hStream) {
    CUstream stream = to_driver(hStream);
    CUmemoryPool real = NULL;
    struct stream_ref ref;
    struct object *pool = NULL;
    if (is_for_arena(dptr, bytesize, stream, &ref)) {
        const struct object *context = object_of_real(ref.context);
        CUdevice device = (CUdevice)context->record.context.device;
        if (context->record.type == RECORD_CONTEXT && !driver.cuDeviceGetMemPool(&real, device))
            pool = pool_of_device(real, device);
    }
    return pool ? allocate(pool, bytesize, &ref, dptr)
                : left_to_driver(driver.cuMemAllocAsync(dptr, bytesize, stream), dptr, stream);
}

CUresult hook_cuMemAllocFromPoolAsync(CUdeviceptr *dptr, size_t bytesize, CUmemoryPool pool,
                                      CUstream hStream) {
    CUstream stream = to_driver(hStream);
    struct stream_ref ref;
    if (pool_of(pool) && is_for_arena(dptr, bytesize, stream, &ref))
        return allocate(pool_of(pool), bytesize, &ref, dptr);
    return left_to_driver(driver.cuMemAllocFromPoolAsync(dptr, bytesize, to_driver(pool), stream),
                          dptr, stream);
}

/* A destroyed pool lasts as long as its blocks. */
static void end_if_unused(struct pool_state *state) {
    if (!(state->pool->record.pool.flags & POOL_DESTROYED))
        return;
    trim(state, 0);
    if (state->free_list.bytes)
        over_threshold = true;
    if (!reserved_by(state) && !driver.cuMemPoolDestroy(state->pool->real))
        object_remove(state->pool);
}

CUresult pool_take_back(struct object *block, const CUstream *stream) {
    struct pool_state *state = block->owner->extra;
    uint64_t size = block->record.memory.size;
    struct stream_ref ref;
    LOCK_SCOPE(&lock);
    RELAXED_SCOPE();
    CUresult status = stream ? stream_ref_of(*stream, &ref) : CUDA_SUCCESS;
    if (status == CUDA_SUCCESS)
        status = free_list_add(&state->free_list, block, stream ? &ref : NULL);
    if (status != CUDA_SUCCESS) {
        (void)allocation_reissue(block, size);
        return status;
    }
    block->left_alone = true;
    ipc_forget(block);
    free(atomic_exchange(&block->extra, NULL));
    state->used -= size;
    state->footprint -= suballocator_footprint(size);
    if (reserved_by(state) > state->pool->record.pool.threshold)
        over_threshold = true;
    end_if_unused(state);
    return CUDA_SUCCESS;
}

CUresult hook_cuMemPoolDestroy(CUmemoryPool pool) {
    struct object *object = pool_of(pool);
    if (!object || object->record.pool.flags & POOL_DEFAULT)
        return driver.cuMemPoolDestroy(to_driver(pool));
    CUdevice device = (CUdevice)object->record.pool.device;
    CUmemoryPool current = NULL;
    if (!driver.cuDeviceGetMemPool(&current, device) && current == object->real &&
        !driver.cuDeviceGetDefaultMemPool(&current, device))
        (void)driver.cuDeviceSetMemPool(device, current);
    LOCK_SCOPE(&lock);
    object->record.pool.flags |= POOL_DESTROYED;
    end_if_unused(object->extra);
    return CUDA_SUCCESS;
}

/* Returns whether work still uses some that should go. */
static bool trim_all(bool drains) {
    LOCK_SCOPE(&lock);
    bool is_busy = false;
    over_threshold = false;
    for (struct pool_state *state = pools, *next; state; state = next) {
        uint64_t keep = drains ? 0 : state->pool->record.pool.threshold;
        next = state->next;
        trim(state, keep);
        if (state->free_list.bytes && reserved_by(state) > keep)
            over_threshold = is_busy = true;
        end_if_unused(state);
    }
    return is_busy;
}

/* It polls, since that work may be waiting for a thread that needs the lock. */
void pools_drain(void) {
    for (int waited_ms = 0; trim_all(true) && waited_ms < DRAIN_MS_MAX; waited_ms++)
        sleep_ns(NS_PER_MS);
    LOCK_SCOPE(&lock);
    free_list_drop_events(NULL);
}

void note_cuCtxSynchronize(void) {
    if (over_threshold)
        trim_all(false);
}

void note_cuStreamSynchronize(void) {
    note_cuCtxSynchronize();
}

void note_cuEventSynchronize(void) {
    note_cuCtxSynchronize();
}

void pools_end_context(CUcontext real) {
    LOCK_SCOPE(&lock);
    for (struct pool_state *state = pools; state; state = state->next)
        free_list_end_context(&state->free_list, real);
    free_list_drop_events(real);
}

void note_cuMemPoolTrimTo(CUmemoryPool pool, size_t minBytesToKeep) {
    LOCK_SCOPE(&lock);
    if (pool_of(pool))
        trim(pool_of(pool)->extra, minBytesToKeep);
}

void note_cuMemPoolGetAttribute(CUmemoryPool pool, CUmemPool_attribute attr, void *value) {
    LOCK_SCOPE(&lock);
    const struct pool_state *state = pool_of(pool) ? pool_of(pool)->extra : NULL;
    if (!state || attr < CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT ||
        attr > CU_MEMPOOL_ATTR_USED_MEM_HIGH)
        return;
    const uint64_t figures[] = {reserved_by(state), state->reserved_high, state->used,
                                state->used_high};
    *(cuuint64_t *)value += figures[attr - CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT];
}

void note_cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute attr, void *value) {
    LOCK_SCOPE(&lock);
    struct pool_state *state = pool_of(pool) ? pool_of(pool)->extra : NULL;
    if (!state) {
        blocker_note(BLOCKER_UNLOGGED_CALL, "cuMemPoolSetAttribute");
    } else if (attr == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD) {
        state->pool->record.pool.threshold = *(cuuint64_t *)value;
        over_threshold = true;
    } else if (attr == CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH) {
        state->reserved_high = reserved_by(state);
    } else if (attr == CU_MEMPOOL_ATTR_USED_MEM_HIGH) {
        state->used_high = state->used;
    }
}

CUresult hook_cuMemPoolSetAccess(CUmemoryPool pool, const CUmemAccessDesc *map, size_t count) {
    CUresult status = driver.cuMemPoolSetAccess(to_driver(pool), map, count);
    struct object *object = pool_of(pool);
    if (status == CUDA_SUCCESS && !object)
        blocker_note(BLOCKER_UNLOGGED_CALL, "cuMemPoolSetAccess");
    for (size_t i = 0; object && status == CUDA_SUCCESS && i < count; i++) {
        CUdevice peer = map[i].location.id;
        if (map[i].location.type != CU_MEM_LOCATION_TYPE_DEVICE || peer >= DEVICES_MAX)
            continue;
        if (map[i].flags)
            status = arena_allow_peer((CUdevice)object->record.pool.device, peer);
        LOCK_SCOPE(&lock);
        object->record.pool.peers &= ~(1ULL << peer);
        object->record.pool.peers |= (uint64_t)(map[i].flags != 0) << peer;
    }
    return status;
}

static const CUmemPool_attribute reuse_settings[] = {
    CU_MEMPOOL_ATTR_REUSE_FOLLOW_EVENT_DEPENDENCIES, CU_MEMPOOL_ATTR_REUSE_ALLOW_OPPORTUNISTIC,
    CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES};

static int freeze_pool(struct object *pool) {
    struct record *record = &pool->record;
    CUmemoryPool current = NULL;
    TRY(DRIVER_CALL(cuDeviceGetMemPool, &current, (CUdevice)record->pool.device));
    record->pool.is_current = current == pool->real;
    record->pool.reuse = 0;
    for (size_t i = 0; i < COUNT_OF(reuse_settings); i++) {
        int on = 0;
        TRY(DRIVER_CALL(cuMemPoolGetAttribute, pool->real, reuse_settings[i], &on));
        record->pool.reuse |= (uint64_t)(on != 0) << i;
    }
    return 0;
}

/* Its blocks are the arena's, and stay. */
int pool_tear_down(struct object *pool) {
    if (!(pool->record.pool.flags & POOL_DEFAULT))
        TRY(DRIVER_CALL(cuMemPoolDestroy, pool->real));
    object_tear_down(pool);
    return 0;
}

static int apply_settings(const struct object *pool) {
    const struct record *record = &pool->record;
    CUdevice device = (CUdevice)record->pool.device;
    TRY(DRIVER_CALL(cuMemPoolSetAttribute, pool->real, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD,
                    &(cuuint64_t){record->pool.threshold}));
    for (size_t i = 0; i < COUNT_OF(reuse_settings); i++)
        TRY(DRIVER_CALL(cuMemPoolSetAttribute, pool->real, reuse_settings[i],
                        &(int){record->pool.reuse >> i & 1}));
    for (CUdevice peer = 0; peer < DEVICES_MAX; peer++) {
        CUmemAccessDesc grant = {{.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = peer},
                                 CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
        if (!(record->pool.peers >> peer & 1))
            continue;
        TRY(DRIVER_CALL(cuMemPoolSetAccess, pool->real, &grant, 1));
        TRY(driver_check(arena_allow_peer(device, peer), "cuMemSetAccess"));
    }
    return record->pool.is_current ? DRIVER_CALL(cuDeviceSetMemPool, device, pool->real) : 0;
}

static int replay_pool(struct object *pool) {
    CUdevice device = (CUdevice)pool->record.pool.device;
    CUmemoryPool real = NULL;
    CUmemPoolProps properties = properties_of(device, pool->record.pool.flags);
    if (!pool->extra) {
        TRY(give_state(pool) ? 0 : fail_memory());
        FOR_EACH_CHILD(block, pool)
            count_in(pool->extra, block->record.memory.size);
    }
    TRY(pool->record.pool.flags & POOL_DEFAULT
            ? DRIVER_CALL(cuDeviceGetDefaultMemPool, &real, device)
            : DRIVER_CALL(cuMemPoolCreate, &real, &properties));
    TRY(object_set_real(pool, real));
    return apply_settings(pool);
}

static void forget_pool(struct object *pool) {
    struct pool_state *state = pool->extra;
    if (state)
        LL_DELETE(pools, state);
}

const struct kind pool_kind = {
    .has_handle = true, .freeze = freeze_pool, .replay = replay_pool, .forget = forget_pool};
