#include "shim/objects/memory/suballocator.h"

#include <search.h>

#include "common/base/util.h"
#include "shim/objects/context/context.h"
#include "shim/objects/memory/free_ranges.h"

#define SLAB (64 * MIB)
#define SLAB_BLOCK_MIN (256 * KIB)
#define SLAB_BLOCK_MAX (16 * MIB)

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *shared_regions; /* a tsearch tree of records, each of which starts an object */
static struct free_ranges in_granules[DEVICES_MAX], in_slabs[DEVICES_MAX];

uint64_t suballocator_footprint(uint64_t size) {
    return round_up(size, size <= SLAB_BLOCK_MAX ? BLOCK_ALIGNMENT : GRANULE);
}

/* Free ranges must not merge across regions. Granules are aligned, and a slab's end is left out. */
static struct free_ranges *ranges_for(uint64_t region_size, uint64_t device) {
    in_granules[device].boundary = GRANULE;
    return region_size == SLAB ? &in_slabs[device] : &in_granules[device];
}

static uint64_t capacity_of(const struct record *region) {
    return region->memory.size - (region->memory.size == SLAB ? BLOCK_ALIGNMENT : 0);
}

static void give(const struct record *region, uint64_t start, uint64_t end) {
    free_ranges_give(ranges_for(region->memory.size, region->memory.device), start, end - start);
}

static bool take_shared(struct object *draft, CUdevice device, uint64_t size,
                        uint64_t region_size) {
    LOCK_SCOPE(&lock);
    draft->record.handle = free_ranges_take(ranges_for(region_size, (uint64_t)device), size);
    struct object **found =
        tfind(&(struct record){.handle = draft->record.handle, .memory.size = 1}, &shared_regions,
              records_compare_ranges);
    draft->source = found ? *found : NULL;
    return found != NULL;
}

/* Its bytes from `start` to `end` are in use. */
static bool share(struct record *region, uint64_t start, uint64_t end) {
    LOCK_SCOPE(&lock);
    if (!tsearch(region, &shared_regions, records_compare_ranges))
        return false;
    region->memory.shared = true;
    give(region, region->handle, start);
    give(region, end, region->handle + capacity_of(region));
    return true;
}

static CUresult place_alone(struct object *draft, CUdevice device, uint64_t region_size) {
    CUresult status = region_create(device, region_size, 0, &draft->source);
    draft->record.handle = status ? 0 : draft->source->record.handle;
    return status;
}

static CUresult place_shared(struct object *draft, CUdevice device, uint64_t size,
                             uint64_t region_size) {
    if (take_shared(draft, device, size, region_size))
        return CUDA_SUCCESS;
    CUresult status = place_alone(draft, device, region_size);
    if (status || share(&draft->source->record, draft->record.handle, draft->record.handle + size))
        return status;
    object_remove(draft->source);
    return CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult suballocator_find(struct object *draft, CUdevice device) {
    uint64_t size = round_up(draft->record.memory.size, BLOCK_ALIGNMENT);
    bool suits_slab = draft->owner->record.type == RECORD_POOL && size >= SLAB_BLOCK_MIN &&
                      size <= SLAB_BLOCK_MAX;
    if (suits_slab && place_shared(draft, device, size, SLAB) == CUDA_SUCCESS)
        return CUDA_SUCCESS;
    return size < GRANULE ? place_shared(draft, device, size, GRANULE)
                          : place_alone(draft, device, round_up(size, GRANULE));
}

bool suballocator_vacate(const struct object *allocation) {
    const struct record *record = &allocation->record, *region = &allocation->source->record;
    if (!region->memory.shared)
        return true;
    LOCK_SCOPE(&lock);
    give(region, record->handle, record->handle + round_up(record->memory.size, BLOCK_ALIGNMENT));
    if (!free_ranges_take_whole(ranges_for(region->memory.size, region->memory.device),
                                region->handle, capacity_of(region)))
        return false;
    tdelete(region, &shared_regions, records_compare_ranges);
    return true;
}

static uint64_t end_of(const struct object *allocation) {
    return allocation->record.handle + round_up(allocation->record.memory.size, BLOCK_ALIGNMENT);
}

int suballocator_adopt(struct object *const *allocations, size_t count) {
    for (size_t first = 0, last = 0; first < count; first = ++last) {
        struct record *region = &allocations[first]->source->record;
        for (; last + 1 < count && &allocations[last + 1]->source->record == region; last++) {
            if (!region->memory.shared ||
                allocations[last + 1]->record.handle < end_of(allocations[last]))
                return fail(OUTCOME_DAMAGED, "the log has allocations that overlap");
            LOCK_SCOPE(&lock);
            give(region, end_of(allocations[last]), allocations[last + 1]->record.handle);
        }
        if (region->memory.shared &&
            !share(region, allocations[first]->record.handle, end_of(allocations[last])))
            return fail_memory();
    }
    return 0;
}
