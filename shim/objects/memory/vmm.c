#include "shim/objects/memory/vmm.h"

#include <search.h>

#include "common/base/util.h"
#include "hooks.h"
#include "shim/core/blockers.h"
#include "shim/core/call_scratch.h"
#include "shim/objects/code/global_aliases.h"
#include "shim/objects/context/context.h"
#include "shim/objects/context/single_host.h"
#include "shim/objects/ipc/ipc.h"
#include "shim/objects/memory/allocation.h"
#include "shim/objects/memory/host_vmm.h"
#include "shim/objects/memory/released.h"

/* Stands for a part of the arena, of which the program may ask nothing. */
#define NO_MEMORY ((void *)4096)

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* tsearch trees of records, each of which starts an object. */
static void *reservations, *physicals, *mappings;

static struct object *find(void *const *tree, uint64_t address, uint64_t size) {
    struct object **found = tfind(&(struct record){.handle = address, .memory.size = size}, tree,
                                  records_compare_ranges);
    return found ? *found : NULL;
}

static bool list(void **tree, struct object *object) {
    LOCK_SCOPE(&lock);
    bool listed = object && tsearch(&object->record, tree, records_compare_ranges);
    if (object && !listed)
        blocker_note(BLOCKER_NO_MEMORY, record_type_name(object->record.type));
    return listed;
}

/* Off the list before the driver is called, since it may then give the range to another thread. */
static struct object *withdraw(void **tree, uint64_t address, uint64_t size) {
    LOCK_SCOPE(&lock);
    struct object *object = size ? find(tree, address, size) : NULL;
    if (object)
        tdelete(&object->record, tree, records_compare_ranges);
    return object;
}

CUresult hook_cuMemAddressReserve(CUdeviceptr *ptr, size_t size, size_t alignment, CUdeviceptr addr,
                                  unsigned long long flags) {
    CUresult status = driver.cuMemAddressReserve(ptr, size, alignment, addr, flags);
    if (status == CUDA_SUCCESS)
        list(&reservations,
             object_add(&(struct object){
                 .record = {
                     .type = RECORD_RESERVATION,
                     .handle = *ptr,
                     .memory = {.size = size, .flags = *ptr == addr ? RESERVATION_PLACED : 0}}}));
    return status;
}

CUresult hook_cuMemAddressFree(CUdeviceptr ptr, size_t size) {
    bool is_mapped;
    if (host_vmm_span(ptr, size, &is_mapped) < size || is_mapped)
        return CUDA_ERROR_INVALID_VALUE;
    struct object *reservation = withdraw(&reservations, ptr, 1);
    CUresult status =
        arena_holds(ptr) ? CUDA_ERROR_INVALID_VALUE : driver.cuMemAddressFree(ptr, size);
    if (status != CUDA_SUCCESS)
        list(&reservations, reservation);
    return object_destroyed(reservation, status);
}

static CUmemGenericAllocationHandle real_of(const struct object *physical) {
    return (CUmemGenericAllocationHandle)physical->record.memory.id;
}

static struct object *physical_of(CUmemGenericAllocationHandle handle) {
    struct object *physical = arena_holds(handle) ? find(&physicals, handle, 1) : NULL;
    return physical && physical->record.handle == handle ? physical : NULL;
}

CUmemGenericAllocationHandle to_driver_memory(CUmemGenericAllocationHandle handle) {
    LOCK_SCOPE(&lock);
    const struct object *physical = physical_of(handle);
    return physical && !physical->torn_down ? real_of(physical) : arena_holds(handle) ? 0 : handle;
}

/* Whether a region's memory can do all that the program has asked of this. */
static bool is_ordinary(const CUmemAllocationProp *properties, size_t size) {
    return properties->type == CU_MEM_ALLOCATION_TYPE_PINNED &&
           properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE &&
           (unsigned)properties->location.id < DEVICES_MAX &&
           !(properties->requestedHandleTypes &
             ~(CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR | CU_MEM_HANDLE_TYPE_FABRIC)) &&
           !properties->allocFlags.compressionType &&
           !(properties->allocFlags.usage & ~CU_MEM_CREATE_USAGE_HW_DECOMPRESS) &&
           size % GRANULE == 0;
}

static struct object *log_physical(CUmemGenericAllocationHandle real, size_t size,
                                   const CUmemAllocationProp *properties) {
    struct object draft = {.record = {.type = RECORD_PHYSICAL,
                                      .memory = {.size = size,
                                                 .device = (uint64_t)properties->location.id,
                                                 .id = real,
                                                 .retains = 1}}};
    unsigned types = properties->requestedHandleTypes;
    draft.record.memory.flags =
        (types & CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR ? PHYSICAL_EXPORTABLE : 0) |
        (types & CU_MEM_HANDLE_TYPE_FABRIC ? PHYSICAL_FABRIC : 0) |
        (properties->allocFlags.gpuDirectRDMACapable ? PHYSICAL_RDMA : 0) |
        (properties->allocFlags.usage ? PHYSICAL_DECOMPRESS : 0);
    if (!is_ordinary(properties, size) || !arena_open() ||
        region_create(properties->location.id, size, real, &draft.source) != CUDA_SUCCESS)
        return NULL;
    draft.record.handle = draft.source->record.handle;
    if (types & CU_MEM_HANDLE_TYPE_FABRIC)
        draft.source->record.memory.flags |= REGION_FABRIC;
    struct object *physical = object_add(&draft);
    if (list(&physicals, physical))
        return physical;
    if (physical)
        physical->torn_down = true; /* the program keeps the driver's handle */
    object_remove(physical ? physical : draft.source);
    return NULL;
}

CUresult hook_cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size,
                          const CUmemAllocationProp *prop, unsigned long long flags) {
    if (single_host_refuses(prop))
        return CUDA_ERROR_NOT_SUPPORTED;
    CUresult status = driver.cuMemCreate(handle, size, prop, flags);
    if (status == CUDA_ERROR_OUT_OF_MEMORY) {
        allocations_reclaim();
        status = driver.cuMemCreate(handle, size, prop, flags);
    }
    if (status != CUDA_SUCCESS)
        return status;
    CUmemGenericAllocationHandle real = *handle;
    if (host_vmm_create(prop, size, handle)) { /* the driver has only checked the request */
        (void)driver.cuMemRelease(real);
        return status;
    }
    const struct object *physical = log_physical(real, size, prop);
    if (physical)
        *handle = physical->record.handle;
    else
        blocker_add(BLOCKER_VMM_HANDLE, *handle, "cuMemCreate");
    return status;
}

static void forget_physical(struct object *physical) {
    ipc_forget(physical);
    blocker_remove(BLOCKER_EXPORTED, physical->record.handle);
    if (!physical->torn_down)
        (void)driver.cuMemRelease(real_of(physical));
    if (physical->source)
        object_remove(physical->source);
    else
        arena_give_handle(physical->record.handle);
}

int physical_import(int fd, uint64_t flags, struct object **ret_physical) {
    struct object draft = {
        .record = {.type = RECORD_PHYSICAL,
                   .handle = arena_take_handle(),
                   .memory = {.size = GRANULE,
                              .flags = flags & ~(uint64_t)(PHYSICAL_EXPORTABLE | PHYSICAL_FABRIC),
                              .retains = 1}},
        .left_alone = true};
    if (!draft.record.handle)
        return fail(OUTCOME_FAILED, "the arena has no address left");
    CUmemGenericAllocationHandle real = 0;
    int result = memory_import(fd, &real);
    draft.record.memory.id = real;
    struct object *physical = result < 0 ? NULL : object_add(&draft);
    if (list(&physicals, physical)) {
        *ret_physical = physical;
        return 0;
    }
    draft.torn_down = result < 0;
    if (physical)
        object_remove(physical);
    else
        forget_physical(&draft);
    return result < 0 ? result : fail_memory();
}

/* A handle lasts while the program has a retain of it or a mapping, or another process holds it.
 * Takes the lock itself. */
static void drop_use(struct object *physical, uint64_t *count) {
    {
        LOCK_SCOPE(&lock);
        struct record *record = &physical->record;
        --*count;
        if (!record->memory.retains && !record->memory.mappings)
            record->memory.retains = released_keep(physical);
        if (record->memory.retains || record->memory.mappings)
            return;
        tdelete(record, &physicals, records_compare_ranges);
    }
    object_remove(physical);
}

CUmemGenericAllocationHandle physical_retain(struct object *physical) {
    LOCK_SCOPE(&lock);
    physical->record.memory.retains++;
    return physical->record.handle;
}

struct object *physical_find(CUmemGenericAllocationHandle handle) {
    LOCK_SCOPE(&lock);
    return physical_of(handle);
}

bool mapping_lacks(uint64_t address, uint64_t flag) {
    LOCK_SCOPE(&lock);
    const struct object *mapping = find(&mappings, address, 1);
    return mapping && !(mapping->source->record.memory.flags & flag);
}

void physical_leave_alone(struct object *physical) {
    physical->source->left_alone = true;
    if (!atomic_exchange(&physical->left_alone, true))
        blocker_add(BLOCKER_EXPORTED, physical->record.handle, "cuMemExportToShareableHandle");
}

CUresult hook_cuMemRelease(CUmemGenericAllocationHandle handle) {
    if (!arena_holds(handle))
        return driver.cuMemRelease(handle);
    if (host_vmm_has(handle))
        return host_vmm_release(handle);
    struct object *physical = physical_find(handle);
    if (!physical || !physical->record.memory.retains)
        return CUDA_ERROR_INVALID_VALUE;
    drop_use(physical, &physical->record.memory.retains);
    return CUDA_SUCCESS;
}

CUresult hook_cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *addr) {
    if (host_vmm_retain((uintptr_t)addr, handle))
        return CUDA_SUCCESS;
    {
        LOCK_SCOPE(&lock);
        const struct object *mapping = handle ? find(&mappings, (uintptr_t)addr, 1) : NULL;
        if (mapping) {
            mapping->source->record.memory.retains++;
            *handle = mapping->source->record.handle;
            return CUDA_SUCCESS;
        }
    }
    CUresult status =
        driver.cuMemRetainAllocationHandle(handle, arena_holds((uintptr_t)addr) ? NO_MEMORY : addr);
    if (status == CUDA_SUCCESS && handle)
        blocker_add(BLOCKER_VMM_HANDLE, *handle, "cuMemRetainAllocationHandle");
    return status;
}

/* After a resume the memory is a region's, which can do more than the program asked for. */
CUresult hook_cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp *prop,
                                                     CUmemGenericAllocationHandle handle) {
    if (host_vmm_has(handle))
        return host_vmm_properties(handle, prop);
    CUresult status = driver.cuMemGetAllocationPropertiesFromHandle(prop, to_driver_memory(handle));
    const struct object *physical = status ? NULL : physical_find(handle);
    if (physical) {
        uint64_t flags = physical->record.memory.flags;
        prop->requestedHandleTypes =
            (flags & PHYSICAL_EXPORTABLE ? CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR : 0) |
            (flags & PHYSICAL_FABRIC ? CU_MEM_HANDLE_TYPE_FABRIC : 0);
        prop->allocFlags.gpuDirectRDMACapable = (flags & PHYSICAL_RDMA) != 0;
        prop->allocFlags.usage =
            flags & PHYSICAL_DECOMPRESS ? CU_MEM_CREATE_USAGE_HW_DECOMPRESS : 0;
    }
    return status;
}

/* A program that grows a range reserves the addresses after it, so that counts as continuing it. */
static CUresult map_host(CUdeviceptr address, size_t size, size_t offset,
                         CUmemGenericAllocationHandle handle) {
    bool continues;
    {
        LOCK_SCOPE(&lock);
        const struct object *reservation = find(&reservations, address, 1);
        if (!reservation || !find(&reservations, address + size - 1, 1) ||
            find(&mappings, address, size))
            return CUDA_ERROR_INVALID_VALUE;
        continues = reservation->record.handle != address ||
                    reservation->record.memory.flags & RESERVATION_PLACED;
    }
    return host_vmm_map(handle, address, size, offset, continues);
}

CUresult hook_cuMemMap(CUdeviceptr ptr, size_t size, size_t offset,
                       CUmemGenericAllocationHandle handle, unsigned long long flags) {
    if (host_vmm_has(handle))
        return flags ? CUDA_ERROR_INVALID_VALUE : map_host(ptr, size, offset, handle);
    CUresult status = arena_holds(ptr)
                          ? CUDA_ERROR_INVALID_VALUE
                          : driver.cuMemMap(ptr, size, offset, to_driver_memory(handle), flags);
    if (status != CUDA_SUCCESS)
        return status;
    struct object *physical = physical_find(handle);
    if (!physical) {
        blocker_add(BLOCKER_VMM_MAPPING, ptr, "cuMemMap");
        return status;
    }
    {
        LOCK_SCOPE(&lock);
        physical->record.memory.mappings++;
    }
    list(&mappings,
         object_add(&(struct object){.record = {.type = RECORD_MAPPING,
                                                .handle = ptr,
                                                .mapping = {.size = size, .offset = offset}},
                                     .source = physical}));
    return status;
}

/* One call may unmap many. Until the driver has answered, they are chained through `extra`. */
static CUresult unmap_device(CUdeviceptr ptr, size_t size) {
    struct object *chain = NULL;
    bool are_gone = true; /* with an exporter that has ended */
    for (struct object *mapping; (mapping = withdraw(&mappings, ptr, size)); chain = mapping) {
        mapping->extra = chain;
        are_gone &= mapping->torn_down;
    }
    CUresult status = arena_holds(ptr) ? CUDA_ERROR_INVALID_VALUE : driver.cuMemUnmap(ptr, size);
    if (chain && are_gone)
        status = CUDA_SUCCESS;
    while (chain) {
        struct object *mapping = chain, *physical = mapping->source;
        chain = atomic_exchange(&mapping->extra, NULL);
        if (status != CUDA_SUCCESS) {
            list(&mappings, mapping);
            continue;
        }
        object_remove(mapping);
        drop_use(physical, &physical->record.memory.mappings);
    }
    if (status == CUDA_SUCCESS)
        blockers_remove_range(BLOCKER_VMM_MAPPING, ptr, size);
    return status;
}

struct span {
    CUdeviceptr start;
    size_t size;
    bool is_host;
};

/* Takes as much off the start of a range as is all on the host, or all not. */
static struct span take_span(CUdeviceptr *start, size_t *size) {
    struct span span = {.start = *start};
    span.size = host_vmm_span(*start, *size, &span.is_host);
    *start += span.size;
    *size -= span.size;
    return span;
}

CUresult hook_cuMemUnmap(CUdeviceptr ptr, size_t size) {
    CUresult status;
    do {
        struct span span = take_span(&ptr, &size);
        status = (span.is_host ? host_vmm_unmap : unmap_device)(span.start, span.size);
    } while (status == CUDA_SUCCESS && size);
    return status;
}

CUresult hook_cuMemMapArrayAsync(CUarrayMapInfo *mapInfoList, unsigned int count,
                                 CUstream hStream) {
    CLEANUP(scratch_end) struct scratch scratch;
    scratch_start(&scratch);
    for (unsigned i = 0; mapInfoList && i < count; i++) {
        CUmemGenericAllocationHandle *handle = &mapInfoList[i].memHandle.memHandle;
        scratch_set(&scratch, handle, to_driver_memory(*handle));
    }
    return scratch.exhausted ? CUDA_ERROR_OUT_OF_MEMORY
                             : driver.cuMemMapArrayAsync(mapInfoList, count, to_driver(hStream));
}

/* The driver takes only whole mappings. */
static CUresult set_device_access(CUdeviceptr ptr, size_t size, const CUmemAccessDesc *desc,
                                  size_t count) {
    CUresult status = driver.cuMemSetAccess(ptr, size, desc, count);
    LOCK_SCOPE(&lock);
    for (uint64_t address = ptr; status == CUDA_SUCCESS && address < ptr + size;) {
        struct object *mapping = find(&mappings, address, 1);
        address += mapping ? mapping->record.mapping.size : GRANULE;
        for (const CUmemAccessDesc *grant = desc; mapping && grant < desc + count; grant++) {
            struct record *record = &mapping->record;
            uint64_t bit = 1ULL << grant->location.id % DEVICES_MAX;
            record->mapping.readers &= ~bit;
            record->mapping.writers &= ~bit;
            record->mapping.readers |= grant->flags ? bit : 0;
            record->mapping.writers |= grant->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE ? bit : 0;
        }
    }
    return status;
}

CUresult hook_cuMemSetAccess(CUdeviceptr ptr, size_t size, const CUmemAccessDesc *desc,
                             size_t count) {
    CUresult status;
    do {
        struct span span = take_span(&ptr, &size);
        status = (span.is_host ? host_vmm_set_access : set_device_access)(span.start, span.size,
                                                                          desc, count);
    } while (status == CUDA_SUCCESS && size);
    return status;
}

CUresult hook_cuMemGetAccess(unsigned long long *flags, const CUmemLocation *location,
                             CUdeviceptr ptr) {
    return host_vmm_access(ptr, location, flags)
               ? CUDA_SUCCESS
               : driver.cuMemGetAccess(flags, location, to_driver_address(ptr));
}

int physical_tear_down(struct object *physical) {
    for (struct object *mapping = physical->dependents; mapping;
         mapping = mapping->in_source.next) {
        if (!mapping->torn_down)
            TRY(DRIVER_CALL(cuMemUnmap, mapping->record.handle, mapping->record.mapping.size));
        mapping->torn_down = true;
    }
    if (!physical->torn_down)
        TRY(DRIVER_CALL(cuMemRelease, real_of(physical)));
    physical->torn_down = true;
    return 0;
}

int vmm_tear_down(void) {
    FOR_EACH_OF(object, RECORD_PHYSICAL)
        if (!object->left_alone)
            TRY(physical_tear_down(object));
    return 0;
}

static int replay_reservation(struct object *reservation) {
    TRY(addresses_reserve(reservation->record.handle, reservation->record.memory.size));
    return list(&reservations, reservation) ? 0 : fail_memory();
}

static int replay_physical(struct object *physical) {
    CUmemGenericAllocationHandle real;
    TRY(list(&physicals, physical) ? 0 : fail_memory());
    TRY(DRIVER_CALL(cuMemRetainAllocationHandle, &real, (void *)physical->record.handle));
    physical->record.memory.id = real;
    return 0;
}

static int replay_mapping(struct object *mapping) {
    const struct record *record = &mapping->record;
    CUmemAccessDesc grants[DEVICES_MAX];
    size_t count = 0;
    for (int device = 0; device < DEVICES_MAX; device++)
        if (record->mapping.readers >> device & 1)
            grants[count++] = (CUmemAccessDesc){{.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device},
                                                record->mapping.writers >> device & 1
                                                    ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE
                                                    : CU_MEM_ACCESS_FLAGS_PROT_READ};
    TRY(list(&mappings, mapping) ? 0 : fail_memory());
    TRY(DRIVER_CALL(cuMemMap, record->handle, record->mapping.size, record->mapping.offset,
                    real_of(mapping->source), 0));
    mapping->torn_down = false; /* so that it is unmapped if the next call fails */
    return count ? DRIVER_CALL(cuMemSetAccess, record->handle, record->mapping.size, grants, count)
                 : 0;
}

int physical_import_again(struct object *physical, int fd) {
    CUmemGenericAllocationHandle real;
    TRY(memory_import(fd, &real));
    physical->record.memory.id = real;
    physical->torn_down = false;
    for (struct object *mapping = physical->dependents; mapping; mapping = mapping->in_source.next)
        TRY(replay_mapping(mapping));
    return 0;
}

const struct kind reservation_kind = {.replay = replay_reservation};
const struct kind physical_kind = {.replay = replay_physical, .forget = forget_physical};
const struct kind mapping_kind = {.replay = replay_mapping};
