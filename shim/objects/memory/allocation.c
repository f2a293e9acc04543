#include "shim/objects/memory/allocation.h"

#include <search.h>

#include "common/base/util.h"
#include "hooks.h"
#include "shim/core/blockers.h"
#include "shim/objects/code/global_aliases.h"
#include "shim/objects/context/context.h"
#include "shim/objects/context/stream_capture.h"
#include "shim/objects/ipc/ipc.h"
#include "shim/objects/memory/released.h"
#include "shim/objects/memory/stream_pool.h"
#include "shim/objects/memory/suballocator.h"

#define FIRST_ID ((uint64_t)1 << 40) /* far from the driver's own buffer ids */
#define UNSWEPT_BYTES_MAX (256 * MIB)

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *live; /* a tsearch tree of records */
static _Atomic uint64_t next_id = FIRST_ID;

/* Freed by the program, but perhaps still in use by queued work. */
static struct {
    struct object **objects;
    size_t count, capacity;
    _Atomic uint64_t bytes;
} unswept;

static void sweep(void);

/* An object starts with its record. */
static struct object *find_locked(uint64_t address) {
    struct object **found =
        tfind(&(struct record){.handle = address, .memory.size = 1}, &live, records_compare_ranges);
    return found ? *found : NULL;
}

static bool make_live(struct object *allocation) {
    LOCK_SCOPE(&lock);
    return tsearch(&allocation->record, &live, records_compare_ranges) != NULL;
}

bool allocation_find(uint64_t address, struct allocation_view *ret_view) {
    LOCK_SCOPE(&lock);
    const struct object *found = find_locked(address);
    if (!found)
        return false;
    const struct record *record = &found->record;
    bool is_pooled = found->owner->record.type == RECORD_POOL;
    *ret_view = (struct allocation_view){
        .start = record->handle,
        .size = record->memory.size,
        .id = record->memory.id,
        .sync_memops = record->memory.flags,
        .is_imported = found->source->left_alone,
        .context = is_pooled ? NULL : object_handle(found->owner),
        .pool = is_pooled ? object_handle(found->owner) : NULL,
    };
    return true;
}

struct object *allocation_at(uint64_t address) {
    LOCK_SCOPE(&lock);
    struct object *found = find_locked(address);
    return found && found->record.handle == address ? found : NULL;
}

void allocation_set_sync_memops(uint64_t address, bool on) {
    LOCK_SCOPE(&lock);
    struct object *found = find_locked(address);
    if (found)
        found->record.memory.flags = on;
}

bool allocation_overrun(uint64_t address, size_t size) {
    struct allocation_view view;
    return size && arena_holds(address) &&
           (!allocation_find(address, &view) || size > view.start + view.size - address);
}

static bool drop_unswept(const struct object *allocation) {
    for (size_t i = unswept.count; allocation && i-- > 0;) {
        if (unswept.objects[i] == allocation) {
            unswept.objects[i] = unswept.objects[--unswept.count];
            unswept.bytes -= allocation->record.memory.size;
            return true;
        }
    }
    return false;
}

static void unlist(const struct object *allocation) {
    LOCK_SCOPE(&lock);
    if (find_locked(allocation->record.handle) == allocation)
        tdelete(&allocation->record, &live, records_compare_ranges);
    else
        drop_unswept(allocation);
}

static void forget_allocation(struct object *allocation) {
    ipc_forget(allocation);
    unlist(allocation);
    if (suballocator_vacate(allocation))
        object_remove(allocation->source);
}

static struct object *log_allocation(struct object *draft) {
    draft->record.type = RECORD_ALLOCATION;
    draft->record.memory.id = next_id++;
    struct object *allocation = object_add(draft);
    if (allocation && make_live(allocation))
        return allocation;
    if (allocation)
        object_remove(allocation);
    else
        forget_allocation(draft);
    return NULL;
}

CUresult allocation_create(struct object *owner, CUdevice device, size_t size,
                           struct object **ret_allocation) {
    struct object draft = {.record.memory.size = size, .owner = owner};
    if (size > arena_size)
        return CUDA_ERROR_OUT_OF_MEMORY;
    if (unswept.bytes > UNSWEPT_BYTES_MAX)
        sweep();
    CUresult status = suballocator_find(&draft, device);
    if (status == CUDA_ERROR_OUT_OF_MEMORY) {
        allocations_reclaim();
        status = suballocator_find(&draft, device);
    }
    *ret_allocation = status ? NULL : log_allocation(&draft);
    return status || *ret_allocation ? status : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult allocation_reissue(struct object *allocation, size_t size) {
    /* The preflight reads the size while the program runs. */
    __atomic_store_n(&allocation->record.memory.size, size, __ATOMIC_RELAXED);
    allocation->record.memory.id = next_id++;
    allocation->record.memory.flags = 0;
    allocation->left_alone = false;
    if (make_live(allocation))
        return CUDA_SUCCESS;
    object_remove(allocation);
    return CUDA_ERROR_OUT_OF_MEMORY;
}

struct object *allocation_import(struct object *context, struct object *region, uint64_t offset,
                                 uint64_t size) {
    region->left_alone = true;
    return log_allocation(&(struct object){
        .record = {.handle = region->record.handle + offset, .memory.size = size},
        .owner = context,
        .source = region,
        .left_alone = true,
    });
}

/* The context to allocate in, or NULL to leave the call, and so its error, to the driver. */
static struct object *context_for_arena(void) {
    struct object *context = context_current();
    size_t limit;
    bool healthy = context && driver.cuCtxGetLimit(&limit, CU_LIMIT_STACK_SIZE) == CUDA_SUCCESS;
    if (!healthy || context->record.context.device >= DEVICES_MAX ||
        !driver_supports((CUdevice)context->record.context.device,
                         CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED))
        return NULL;
    return arena_open() ? context : NULL;
}

static CUresult left_to_driver(CUresult status, const CUdeviceptr *address) {
    if (status == CUDA_SUCCESS && address)
        blocker_add(BLOCKER_OUTSIDE_ARENA, *address, "cuMemAlloc");
    return status;
}

CUresult hook_cuMemAlloc_v2(CUdeviceptr *dptr, size_t bytesize) {
    struct object *context = dptr && bytesize ? context_for_arena() : NULL;
    if (!context)
        return left_to_driver(driver.cuMemAlloc_v2(dptr, bytesize), dptr);
    *dptr = 0;
    struct object *allocation = NULL;
    CUresult status = captures_check_unsafe_call();
    if (status == CUDA_SUCCESS)
        status = allocation_create(context, (CUdevice)context->record.context.device, bytesize,
                                   &allocation);
    if (status == CUDA_SUCCESS)
        *dptr = allocation->record.handle;
    return status;
}

CUresult hook_cuMemAllocPitch_v2(CUdeviceptr *dptr, size_t *pPitch, size_t WidthInBytes,
                                 size_t Height, unsigned int ElementSizeBytes) {
    size_t pitch = round_up(WidthInBytes, BLOCK_ALIGNMENT), size = 0;
    bool valid = dptr && pPitch && !__builtin_mul_overflow(pitch, Height, &size) && size &&
                 (ElementSizeBytes == 4 || ElementSizeBytes == 8 || ElementSizeBytes == 16);
    if (!valid || !context_for_arena())
        return left_to_driver(
            driver.cuMemAllocPitch_v2(dptr, pPitch, WidthInBytes, Height, ElementSizeBytes), dptr);
    CUresult status = hook_cuMemAlloc_v2(dptr, size);
    if (status == CUDA_SUCCESS)
        *pPitch = pitch;
    return status;
}

/* Takes the allocation that starts at the address from the program. */
static struct object *withdraw(CUdeviceptr address) {
    LOCK_SCOPE(&lock);
    struct object *allocation = find_locked(address);
    if (!allocation || allocation->record.handle != address || allocation->source->left_alone)
        return NULL;
    tdelete(&allocation->record, &live, records_compare_ranges);
    return allocation;
}

static void leave_unswept(struct object *allocation) {
    LOCK_SCOPE(&lock);
    if (array_reserve(&unswept.objects, &unswept.capacity, unswept.count + 1,
                      sizeof *unswept.objects) < 0)
        return; /* it then lasts as long as its context */
    unswept.objects[unswept.count++] = allocation;
    unswept.bytes += allocation->record.memory.size;
}

/* Like the driver's own free, this waits for queued work, which may still use the memory. */
static CUresult finish_free(struct object *allocation) {
    CUresult status = context_wait(allocation->owner, 0);
    if (status == CUDA_SUCCESS)
        object_remove(allocation);
    else
        leave_unswept(allocation);
    return status;
}

static struct object *take_unswept(void) {
    LOCK_SCOPE(&lock);
    struct object *last = unswept.count ? unswept.objects[unswept.count - 1] : NULL;
    return drop_unswept(last) ? last : NULL;
}

static void sweep(void) {
    if (!unswept.bytes)
        return;
    LOCK_SCOPE(&context_lifetime_lock); /* they may be of contexts that other threads own */
    for (struct object *allocation; (allocation = take_unswept());)
        if (finish_free(allocation) != CUDA_SUCCESS)
            return;
}

void allocations_reclaim(void) {
    sweep();
    released_sweep();
    pools_drain();
}

CUresult hook_cuMemFree_v2(CUdeviceptr dptr) {
    if (!arena_holds(dptr))
        return driver.cuMemFree_v2(to_driver_address(dptr));
    CUresult status = captures_check_unsafe_call();
    if (status == CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)
        return status;
    struct object *allocation = withdraw(dptr);
    if (!allocation) /* which is how a block of another process's pool is closed */
        return hook_cuIpcCloseMemHandle(dptr);
    if (allocation->owner->record.type == RECORD_POOL)
        return pool_take_back(allocation, NULL);
    status = finish_free(allocation);
    if (status == CUDA_SUCCESS)
        sweep();
    return status == CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED ? CUDA_SUCCESS : status;
}

CUresult hook_cuMemFreeAsync(CUdeviceptr dptr, CUstream hStream) {
    if (!arena_holds(dptr))
        return driver.cuMemFreeAsync(to_driver_address(dptr), to_driver(hStream));
    CUstreamCaptureStatus capturing = CU_STREAM_CAPTURE_STATUS_NONE;
    CUresult status = driver.cuStreamIsCapturing(to_driver(hStream), &capturing);
    if (status != CUDA_SUCCESS)
        return status;
    struct object *allocation = capturing ? NULL : withdraw(dptr);
    if (!allocation)
        return capturing ? CUDA_ERROR_INVALID_VALUE : hook_cuIpcCloseMemHandle(dptr);
    if (allocation->owner->record.type == RECORD_POOL)
        return pool_take_back(allocation, &(CUstream){to_driver(hStream)});
    leave_unswept(allocation);
    return CUDA_SUCCESS;
}

int allocations_adopt(void) {
    AUTO_FREE struct object **allocations = NULL;
    size_t count = 0;
    TRY(objects_by_address(RECORD_BIT(ALLOCATION), &allocations, &count));
    for (size_t i = 0; i < count; i++) {
        next_id = MAX(next_id, allocations[i]->record.memory.id + 1);
        if (!make_live(allocations[i]))
            return fail_memory();
    }
    return suballocator_adopt(allocations, count);
}

const struct kind allocation_kind = {.forget = forget_allocation};
