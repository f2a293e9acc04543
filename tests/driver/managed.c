#include "tests/driver/managed.h"

#include <sys/mman.h>

#include "tests/driver/capacity.h"
#include "tests/driver/capture.h"

#define UNTOUCHED CU_DEVICE_INVALID

struct granule {
    CUdevice home; /* or CU_DEVICE_CPU */
    _Atomic CUdevice touched_by;
};

struct managed {
    struct region region;
    struct managed *next;
    size_t granule_count;
    struct granule granules[];
};

struct prefetch {
    uint64_t address, size, region_id;
    CUdevice destination;
};

static struct managed *all_managed;

/* What does not fit on the device stays on the host. */
static void move_granule(struct granule *granule, CUdevice destination) {
    if (granule->home == destination)
        return;
    if (granule->home != CU_DEVICE_CPU)
        capacity_return(granule->home, GRANULE);
    bool fits = destination != CU_DEVICE_CPU && capacity_take(destination, GRANULE) == CUDA_SUCCESS;
    granule->home = fits ? destination : CU_DEVICE_CPU;
}

static size_t granule_index(const struct region *region, uint64_t address) {
    return (address - region->start) / GRANULE;
}

static void move_range(struct region *region, uint64_t address, uint64_t size,
                       CUdevice destination) {
    struct managed *managed = region->owner;
    for (size_t i = granule_index(region, address); i <= granule_index(region, address + size - 1);
         i++)
        move_granule(&managed->granules[i], destination);
}

void managed_touch(const struct region *region, uint64_t address, uint64_t size, CUdevice device) {
    struct managed *managed = region->owner;
    for (size_t i = granule_index(region, address); i <= granule_index(region, address + size - 1);
         i++)
        managed->granules[i].touched_by = device;
}

void managed_follow_kernels(void) {
    for (struct managed *managed = all_managed; managed; managed = managed->next) {
        for (size_t i = 0; i < managed->granule_count; i++) {
            CUdevice device = atomic_exchange(&managed->granules[i].touched_by, UNTOUCHED);
            if (device != UNTOUCHED)
                move_granule(&managed->granules[i], device);
        }
    }
}

static void managed_finish(void *object) {
    struct managed *managed = object;
    struct region *region = &managed->region;
    region_withdraw(region);
    move_range(region, region->start, region->size, CU_DEVICE_CPU);
    munmap((void *)region->start, region->size);
    LL_DELETE(all_managed, managed);
}

CUresult cuMemAllocManaged(CUdeviceptr *ret_address, size_t size, unsigned flags) {
    ENTER();
    REQUIRE(ret_address && size && (flags == CU_MEM_ATTACH_GLOBAL || flags == CU_MEM_ATTACH_HOST),
            INVALID_VALUE);
    FIND_CONTEXT(context, NULL);
    CHECK(capture_forbid_unsafe_call());
    void *bytes = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    REQUIRE(bytes != MAP_FAILED, OUT_OF_MEMORY);

    size_t count = round_up(size, GRANULE) / GRANULE;
    struct managed *managed = object_new(
        KIND_UNNAMED, sizeof *managed + count * sizeof *managed->granules, context, managed_finish);
    managed->granule_count = count;
    for (size_t i = 0; i < count; i++)
        managed->granules[i] = (struct granule){CU_DEVICE_CPU, UNTOUCHED};
    struct region *region = &managed->region;
    region->kind = REGION_MANAGED;
    region->device = context->device;
    region->start = region->mapping_start = (uint64_t)bytes;
    region->size = size;
    region->mapping_size = round_up(size, PAGE_BYTES);
    region->owner = managed;
    region->host_flags = CU_MEMHOSTALLOC_DEVICEMAP;
    region_publish(region);
    LL_PREPEND(all_managed, managed);
    move_range(region, region->start, size, context->device);
    return ANSWER(ret_address, region->start);
}

static CUresult run_prefetch(const void *payload, struct context *context) {
    (void)context;
    const struct prefetch *prefetch = payload;
    LOCK_SCOPE(&driver_lock);
    struct region *region = region_at(prefetch->address);
    if (region && region->object.id == prefetch->region_id)
        move_range(region, prefetch->address, prefetch->size, prefetch->destination);
    return CUDA_SUCCESS;
}

static CUresult submit_prefetch(CUdeviceptr address, size_t size, CUdevice destination,
                                CUstream handle) {
    FIND_STREAM(stream, handle);
    const struct region *region = region_at(address);
    REQUIRE(size && region && region->kind == REGION_MANAGED && region_covers(address, size, false),
            INVALID_VALUE);
    struct prefetch prefetch = {address, size, region->object.id, destination};
    return stream_submit(stream, work_new(run_prefetch, &prefetch, sizeof prefetch));
}

CUresult cuMemPrefetchAsync(CUdeviceptr address, size_t size, CUdevice device, CUstream stream) {
    ENTER();
    if (device != CU_DEVICE_CPU)
        CHECK(device_check(device));
    return submit_prefetch(address, size, device, stream);
}

CUresult cuMemPrefetchAsync_v2(CUdeviceptr address, size_t size, CUmemLocation location,
                               unsigned flags, CUstream stream) {
    ENTER();
    REQUIRE(!flags && location.type && location.type <= CU_MEM_LOCATION_TYPE_HOST_NUMA_CURRENT,
            INVALID_VALUE);
    if (location.type != CU_MEM_LOCATION_TYPE_DEVICE)
        return submit_prefetch(address, size, CU_DEVICE_CPU, stream);
    CHECK(device_check(location.id));
    return submit_prefetch(address, size, location.id, stream);
}
