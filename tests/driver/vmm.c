/* Virtual memory management. None of it belongs to a context, and none of it waits for work. */
#include "tests/driver/gpus.h"
#include "tests/driver/memory.h"

struct reservation {
    uint64_t start, size;
    struct reservation *prev, *next;
};

struct physical {
    struct object object;
    CUmemAllocationProp properties;
    struct backing *backing;
    unsigned retains, mappings;
};

static struct reservation *reservations;

static struct reservation *reservation_holding(uint64_t start, uint64_t size) {
    struct reservation *each;
    DL_FOREACH(reservations, each) {
        if (start >= each->start && size <= each->size && start - each->start <= each->size - size)
            break;
    }
    return each;
}

bool reservation_find(uint64_t address, uint64_t *ret_start, uint64_t *ret_size) {
    const struct reservation *reservation = reservation_holding(address, 1);
    if (reservation) {
        *ret_start = reservation->start;
        *ret_size = reservation->size;
    }
    return reservation;
}

CUresult cuMemAddressReserve(CUdeviceptr *ret_address, size_t size, size_t alignment,
                             CUdeviceptr hint, unsigned long long flags) {
    ENTER();
    REQUIRE(ret_address && size && (size | hint) % GRANULE == 0 && powerof2(alignment) && !flags,
            INVALID_VALUE);
    uint64_t start =
        addresses_reserve(settings()->misplace ? 0 : hint, size, MAX(alignment, GRANULE));
    REQUIRE(start, OUT_OF_MEMORY);
    struct reservation *reservation = allocate(sizeof *reservation);
    *reservation = (struct reservation){.start = start, .size = size};
    DL_APPEND(reservations, reservation);
    return ANSWER(ret_address, start);
}

CUresult cuMemAddressFree(CUdeviceptr start, size_t size) {
    ENTER();
    struct reservation *reservation = reservation_holding(start, size);
    REQUIRE(reservation && reservation->size == size && !region_overlapping(start, size),
            INVALID_VALUE);
    addresses_release(start, size);
    DL_DELETE(reservations, reservation);
    free(reservation);
    return CUDA_SUCCESS;
}

static bool is_host(const CUmemLocation *location) {
    return location->type == CU_MEM_LOCATION_TYPE_HOST ||
           location->type == CU_MEM_LOCATION_TYPE_HOST_NUMA;
}

static CUresult check_location(const CUmemLocation *location) {
    REQUIRE(location && (location->type == CU_MEM_LOCATION_TYPE_DEVICE || is_host(location)),
            INVALID_VALUE);
    return is_host(location) ? CUDA_SUCCESS : device_check(location->id);
}

/* The host has one NUMA node. */
static CUresult check_properties(const CUmemAllocationProp *properties) {
    REQUIRE(properties && properties->type == CU_MEM_ALLOCATION_TYPE_PINNED, INVALID_VALUE);
    CUmemLocation location = properties->location;
    REQUIRE(location.type != CU_MEM_LOCATION_TYPE_HOST_NUMA || location.id == 0, INVALID_VALUE);
    REQUIRE(location.type != CU_MEM_LOCATION_TYPE_HOST || !properties->requestedHandleTypes,
            INVALID_VALUE);
    CHECK(check_location(&location));
    REQUIRE(!(properties->allocFlags.usage & CU_MEM_CREATE_USAGE_HW_DECOMPRESS) ||
                (!is_host(&location) && gpu_decompresses(gpu_of(location.id))),
            NOT_SUPPORTED);
    return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(size_t *ret_size, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags option) {
    ENTER();
    CHECK(check_properties(properties));
    REQUIRE(option <= CU_MEM_ALLOC_GRANULARITY_RECOMMENDED, INVALID_VALUE);
    return ANSWER(ret_size, GRANULE);
}

static CUmemGenericAllocationHandle physical_new(struct backing *backing,
                                                 const CUmemAllocationProp *properties) {
    struct physical *physical = object_new(KIND_PHYSICAL, sizeof *physical, NULL, NULL);
    physical->properties = *properties;
    physical->backing = backing;
    physical->retains = 1;
    return (uint64_t)physical->object.handle;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *ret_handle, size_t size,
                     const CUmemAllocationProp *properties, unsigned long long flags) {
    ENTER();
    CHECK(check_properties(properties));
    REQUIRE(ret_handle && size && size % GRANULE == 0 && !flags, INVALID_VALUE);
    struct backing *backing;
    CHECK(backing_new(is_host(&properties->location) ? CU_DEVICE_CPU : properties->location.id,
                      size, &backing));
    return ANSWER(ret_handle, physical_new(backing, properties));
}

static void free_if_unused(struct physical *physical) {
    if (physical->retains || physical->mappings)
        return;
    backing_free(physical->backing);
    object_destroy(physical);
}

#define FIND_PHYSICAL(variable, handle)                                                            \
    struct physical *variable = object_find(KIND_PHYSICAL, (void *)(handle));                      \
    REQUIRE((variable) && (variable)->retains, INVALID_VALUE)

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    ENTER();
    FIND_PHYSICAL(physical, handle);
    physical->retains--;
    free_if_unused(physical);
    return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp *ret_properties,
                                                CUmemGenericAllocationHandle handle) {
    ENTER();
    FIND_PHYSICAL(physical, handle);
    return ANSWER(ret_properties, physical->properties);
}

CUresult cuMemExportToShareableHandle(void *ret_fd, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags) {
    ENTER();
    FIND_PHYSICAL(physical, handle);
    REQUIRE(ret_fd && !flags && physical->properties.requestedHandleTypes & type, INVALID_VALUE);
    if (type == CU_MEM_HANDLE_TYPE_FABRIC)
        return ANSWER((CUmemFabricHandle *)ret_fd, (CUmemFabricHandle){0});
    return backing_export(physical->backing, &physical->properties, ret_fd);
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *ret_handle, void *fd,
                                        CUmemAllocationHandleType type) {
    ENTER();
    REQUIRE(ret_handle && type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, INVALID_VALUE);
    struct backing *backing;
    CUmemAllocationProp properties;
    CHECK(backing_import((int)(intptr_t)fd, &backing, &properties));
    properties.requestedHandleTypes = 0;
    return ANSWER(ret_handle, physical_new(backing, &properties));
}

const CUmemAllocationProp *mapping_properties(const struct region *region) {
    return &((const struct physical *)region->owner)->properties;
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *ret_handle, void *address) {
    ENTER();
    const struct region *region = region_at((uint64_t)address);
    REQUIRE(ret_handle && region && region->kind == REGION_MAPPED, INVALID_VALUE);
    struct physical *physical = region->owner;
    physical->retains++;
    return ANSWER(ret_handle, (uint64_t)physical->object.handle);
}

static void mapping_finish(void *object) {
    struct region *region = object;
    struct physical *physical = region->owner;
    region_withdraw(region);
    if (region->host_access)
        backing_expose(region->backing, region->start, CU_MEM_ACCESS_FLAGS_PROT_NONE);
    physical->mappings--;
    free_if_unused(physical);
}

CUresult cuMemMap(CUdeviceptr start, size_t size, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags) {
    ENTER();
    FIND_PHYSICAL(physical, handle);
    REQUIRE(size && (start | size) % GRANULE == 0 && !flags && reservation_holding(start, size) &&
                !region_overlapping(start, size),
            INVALID_VALUE);
    REQUIRE(offset == 0 && size == backing_size(physical->backing), NOT_SUPPORTED);

    struct region *region = object_new(KIND_UNNAMED, sizeof *region, NULL, mapping_finish);
    region->kind = REGION_MAPPED;
    region->device = is_host(&physical->properties.location) ? 0 : physical->properties.location.id;
    region->start = region->mapping_start = start;
    region->size = region->mapping_size = size;
    region->backing = physical->backing;
    region->maps_host_memory = is_host(&physical->properties.location);
    region->owner = physical;
    region->host_flags = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP;
    region_publish(region);
    physical->mappings++;
    return CUDA_SUCCESS;
}

static bool is_whole_mappings(uint64_t start, uint64_t size) {
    for (uint64_t done = 0; done < size;) {
        const struct region *region = region_at(start + done);
        if (!region || region->kind != REGION_MAPPED || region->start != start + done ||
            region->size > size - done)
            return false;
        done += region->size;
    }
    return size != 0;
}

CUresult cuMemUnmap(CUdeviceptr start, size_t size) {
    ENTER();
    REQUIRE(is_whole_mappings(start, size), INVALID_VALUE);
    for (struct region *region; (region = region_overlapping(start, size));)
        object_destroy(region);
    return CUDA_SUCCESS;
}

static void grant(struct region *region, const CUmemAccessDesc *access) {
    if (is_host(&access->location)) {
        region->host_access = access->flags;
        backing_expose(region->backing, region->start, access->flags);
    } else {
        region->access[access->location.id] = access->flags;
    }
}

static CUresult check_grant(uint64_t start, uint64_t size, const CUmemLocation *location) {
    CHECK(check_location(location));
    for (uint64_t address = start; is_host(location) && address < start + size;) {
        const struct region *region = region_at(address);
        REQUIRE(is_host(&mapping_properties(region)->location), NOT_SUPPORTED);
        address += region->size;
    }
    return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr start, size_t size, const CUmemAccessDesc *grants,
                        size_t count) {
    ENTER();
    REQUIRE(grants && count && is_whole_mappings(start, size), INVALID_VALUE);
    for (size_t i = 0; i < count; i++)
        CHECK(check_grant(start, size, &grants[i].location));
    for (uint64_t address = start; address < start + size;) {
        struct region *region = region_at(address);
        for (size_t i = 0; i < count; i++)
            grant(region, &grants[i]);
        address += region->size;
    }
    return CUDA_SUCCESS;
}

CUresult cuMemGetAccess(unsigned long long *ret_flags, const CUmemLocation *location,
                        CUdeviceptr address) {
    ENTER();
    CHECK(check_location(location));
    const struct region *region = region_at(address);
    REQUIRE(region, INVALID_VALUE);
    return ANSWER(ret_flags,
                  is_host(location) ? region->host_access : region->access[location->id]);
}

CUresult cuMulticastAddDevice(CUmemGenericAllocationHandle team, CUdevice device) {
    ENTER();
    FIND_PHYSICAL(physical, team);
    return device_check(device);
}

static CUresult check_binding(CUmemGenericAllocationHandle team, size_t offset, size_t size,
                              unsigned long long flags) {
    FIND_PHYSICAL(physical, team);
    REQUIRE(!flags && offset + size <= backing_size(physical->backing), INVALID_VALUE);
    return CUDA_SUCCESS;
}

CUresult cuMulticastBindMem(CUmemGenericAllocationHandle team, size_t offset,
                            CUmemGenericAllocationHandle memory, size_t memory_offset, size_t size,
                            unsigned long long flags) {
    ENTER();
    FIND_PHYSICAL(physical, memory);
    REQUIRE(memory_offset + size <= backing_size(physical->backing), INVALID_VALUE);
    return check_binding(team, offset, size, flags);
}

CUresult cuMulticastUnbind(CUmemGenericAllocationHandle team, CUdevice device, size_t offset,
                           size_t size) {
    ENTER();
    CHECK(device_check(device));
    return check_binding(team, offset, size, 0);
}

CUresult cuMulticastBindAddr(CUmemGenericAllocationHandle team, size_t offset, CUdeviceptr address,
                             size_t size, unsigned long long flags) {
    ENTER();
    REQUIRE(is_whole_mappings(address, size), INVALID_VALUE);
    return check_binding(team, offset, size, flags);
}
