#include "shim/objects/memory/arena.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>

#include "common/base/util.h"
#include "shim/core/settings.h"
#include "shim/objects/context/context.h"
#include "shim/objects/memory/free_ranges.h"

_Atomic uint64_t arena_start, arena_size;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static bool unavailable;
static struct free_ranges free_for_regions, free_for_pinned;

/* For each device, the set of others that may reach its memory. */
static _Atomic uint64_t peers[DEVICES_MAX];

/* The address is only a hint to the driver, so the answer has to be checked. */
int addresses_reserve(uint64_t start, uint64_t size) {
    CUdeviceptr got = 0;
    int result = DRIVER_CALL(cuMemAddressReserve, &got, size, 0, start, 0);
    if (result == 0 && got != start) {
        (void)driver.cuMemAddressFree(got, size);
        result = fail(OUTCOME_REFUSED, "a part of the range is in use");
    }
    if (result < 0)
        return fail(-result, "0x%" PRIx64 "-0x%" PRIx64 ": %s", start, start + size,
                    failure_text());
    return 0;
}

static int reserve(uint64_t start, uint64_t size) {
    int result = addresses_reserve(start, size);
    if (result < 0)
        return fail(-result, "cannot reserve the arena at %s", failure_text());
    arena_start = start;
    arena_size = size;
    return 0;
}

bool arena_open(void) {
    LOCK_SCOPE(&lock);
    if (arena_size || unavailable)
        return !unavailable;
    uint64_t start = settings()->arena_start, size = settings()->arena_size;
    unavailable = reserve(start, size) < 0;
    if (unavailable) {
        say(LEVEL_WARN,
            "%s. The program runs on, but cannot be saved. Set GPUSNAP_ARENA to a free "
            "address.",
            failure_text());
        return false;
    }
    object_add(
        &(struct object){.record = {.type = RECORD_ARENA, .handle = start, .memory.size = size}});
    free_ranges_give(&free_for_regions, start, size);
    free_ranges_give(&free_for_pinned, start + size, size);
    return true;
}

static uint64_t take(struct free_ranges *ranges, uint64_t size) {
    LOCK_SCOPE(&lock);
    return free_ranges_take(ranges, size);
}

static void give(struct free_ranges *ranges, uint64_t start, uint64_t size) {
    LOCK_SCOPE(&lock);
    free_ranges_give(ranges, start, size);
}

uint64_t arena_take_handle(void) {
    return arena_open() ? take(&free_for_regions, GRANULE) : 0;
}

void arena_give_handle(uint64_t handle) {
    give(&free_for_regions, handle, GRANULE);
}

/* A large block starts at a chunk, so that CRIU's copy of its pages adds nothing to the store. */
uint64_t arena_take_pinned(uint64_t size) {
    uint64_t length = round_up(size, PAGE_BYTES), slack = size > MIB ? CHUNK_SIZE : 0;
    uint64_t taken = take(&free_for_pinned, length + slack);
    if (!taken || !slack)
        return taken;
    uint64_t start = round_up(taken, CHUNK_SIZE);
    give(&free_for_pinned, taken, start - taken);
    give(&free_for_pinned, start + length, taken + slack - start);
    return start;
}

void arena_give_pinned(uint64_t address, uint64_t size) {
    give(&free_for_pinned, address, round_up(size, PAGE_BYTES));
}

static _Atomic uint64_t devices_used;

bool arena_spans_gpus(void) {
    return __builtin_popcountll(devices_used) > 1;
}

bool arena_has_peer_access(CUdevice a, CUdevice b) {
    return a == b || ((peers[a] >> b | peers[b] >> a) & 1);
}

static CUresult grant_access(const struct record *region) {
    CUmemAccessDesc grants[DEVICES_MAX];
    size_t count = 0;
    devices_used |= 1ULL << region->memory.device;
    uint64_t devices = peers[region->memory.device] | 1ULL << region->memory.device;
    for (int device = 0; device < DEVICES_MAX; device++)
        if (devices >> device & 1)
            grants[count++] = (CUmemAccessDesc){{.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device},
                                                CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    return driver.cuMemSetAccess(region->handle, region->memory.size, grants, count);
}

static CUresult map_handle(const struct record *region, CUmemGenericAllocationHandle memory) {
    CUresult status = driver.cuMemMap(region->handle, region->memory.size, 0, memory, 0);
    /* A driver that failed an earlier try may have refused to undo it too. */
    if (status == CUDA_ERROR_INVALID_VALUE &&
        driver.cuMemUnmap(region->handle, region->memory.size) == CUDA_SUCCESS)
        status = driver.cuMemMap(region->handle, region->memory.size, 0, memory, 0);
    if (status != CUDA_SUCCESS)
        return status;
    status = grant_access(region);
    if (status != CUDA_SUCCESS)
        (void)driver.cuMemUnmap(region->handle, region->memory.size);
    return status;
}

/* The mapping alone keeps the memory alive. */
static CUresult map_and_release(const struct record *region, CUmemGenericAllocationHandle memory) {
    CUresult status = map_handle(region, memory);
    (void)driver.cuMemRelease(memory);
    return status;
}

/* A copy may be on a host that has no fabric, where no export to one can succeed anyway. */
static CUresult create(const struct record *region, CUmemGenericAllocationHandle *ret_memory) {
    CUmemAllocationProp usual = driver_memory_properties((CUdevice)region->memory.device);
    CUmemAllocationProp fabric = usual;
    fabric.requestedHandleTypes |= CU_MEM_HANDLE_TYPE_FABRIC;
    CUresult status = region->memory.flags & REGION_FABRIC
                          ? driver.cuMemCreate(ret_memory, region->memory.size, &fabric, 0)
                          : CUDA_ERROR_NOT_PERMITTED;
    return status == CUDA_ERROR_NOT_PERMITTED || status == CUDA_ERROR_NOT_SUPPORTED
               ? driver.cuMemCreate(ret_memory, region->memory.size, &usual, 0)
               : status;
}

static CUresult map(const struct record *region) {
    CUmemGenericAllocationHandle memory;
    CUresult status = create(region, &memory);
    return status ? status : map_and_release(region, memory);
}

int memory_import(int fd, CUmemGenericAllocationHandle *ret_memory) {
    return DRIVER_CALL(cuMemImportFromShareableHandle, ret_memory, (void *)(intptr_t)fd,
                       CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
}

int region_import(struct object *region, int fd) {
    CUmemGenericAllocationHandle memory;
    TRY(memory_import(fd, &memory));
    TRY(driver_check(map_and_release(&region->record, memory), "mapping device memory"));
    region->torn_down = false;
    region->record.memory.flags |= REGION_IMPORTED;
    return 0;
}

int region_keep_descriptor(struct object *region, int *fd) {
    int *kept = malloc(sizeof *kept);
    if (!kept)
        return fail_memory();
    *kept = *fd;
    *fd = -1;
    region->extra = kept;
    return 0;
}

static void drop_descriptor(struct object *region) {
    AUTO_FREE int *kept = atomic_exchange(&region->extra, NULL);
    if (kept)
        close_pointed(kept);
}

void regions_drop_descriptors_in_child(void) {
    FOR_EACH_OF(object, RECORD_REGION)
        drop_descriptor(object);
}

bool region_is_exportable(const struct object *region) {
    return !(region->record.memory.flags & REGION_IMPORTED) || region->extra;
}

int region_export(const struct object *region, int *ret_fd) {
    const int *kept = region->extra;
    CUmemGenericAllocationHandle memory;
    if (kept)
        return (*ret_fd = fcntl(*kept, F_DUPFD_CLOEXEC, 0)) < 0
                   ? fail_errno(errno, "cannot lend memory")
                   : 0;
    TRY(DRIVER_CALL(cuMemRetainAllocationHandle, &memory, object_handle(region)));
    int result = DRIVER_CALL(cuMemExportToShareableHandle, ret_fd, memory,
                             CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
    (void)driver.cuMemRelease(memory);
    return result;
}

static int copy_into(CUmemGenericAllocationHandle memory, const struct record *region) {
    struct object *copy = NULL;
    TRY(driver_check(
        region_create((CUdevice)region->memory.device, region->memory.size, memory, &copy),
        "mapping device memory"));
    int result =
        DRIVER_CALL(cuMemcpyDtoD_v2, copy->record.handle, region->handle, region->memory.size);
    if (result == 0)
        result = DRIVER_CALL(cuCtxSynchronize);
    object_remove(copy);
    return result;
}

static void release_pointed(const CUmemGenericAllocationHandle *memory) {
    if (*memory)
        (void)driver.cuMemRelease(*memory);
}

int region_make_own(struct object *region, bool *ret_spoiled) {
    struct record *record = &region->record;
    CLEANUP(release_pointed) CUmemGenericAllocationHandle own = 0;
    TRY(driver_check(create(record, &own), "cuMemCreate"));
    TRY(copy_into(own, record));
    TRY(DRIVER_CALL(cuMemUnmap, record->handle, record->memory.size));
    CUresult status = map_handle(record, own);
    if (status != CUDA_SUCCESS)
        status = map_handle(record, own);
    *ret_spoiled = status != CUDA_SUCCESS;
    record->memory.flags &= ~(uint64_t)REGION_IMPORTED;
    return driver_check(status, "mapping device memory");
}

static void forget_region(struct object *region) {
    const struct record *record = &region->record;
    drop_descriptor(region);
    if (region->torn_down || driver.cuMemUnmap(record->handle, record->memory.size) == CUDA_SUCCESS)
        give(&free_for_regions, record->handle, record->memory.size);
}

CUresult region_create(CUdevice device, uint64_t size, CUmemGenericAllocationHandle memory,
                       struct object **ret_region) {
    struct object draft = {.record = {.type = RECORD_REGION,
                                      .handle = take(&free_for_regions, size),
                                      .memory = {.size = size, .device = device}}};
    if (!draft.record.handle)
        return CUDA_ERROR_OUT_OF_MEMORY;
    uint64_t granted = peers[device];
    CUresult status = memory ? map_handle(&draft.record, memory) : map(&draft.record);
    *ret_region = status ? NULL : object_add(&draft);
    if (!*ret_region) {
        draft.torn_down = status != CUDA_SUCCESS;
        forget_region(&draft);
        return status ? status : CUDA_ERROR_OUT_OF_MEMORY;
    }
    if (granted != peers[device]) /* a peer was enabled before the region could be found */
        (void)grant_access(&draft.record);
    return CUDA_SUCCESS;
}

int region_tear_down(struct object *region) {
    TRY(DRIVER_CALL(cuMemUnmap, region->record.handle, region->record.memory.size));
    drop_descriptor(region);
    object_tear_down(region);
    return 0;
}

struct peer_grant {
    uint64_t device;
    CUresult status;
};

static void grant_to_peers(struct object *object, void *context) {
    struct peer_grant *grant = context;
    if (!grant->status && object->record.type == RECORD_REGION && !object->torn_down &&
        object->record.memory.device == grant->device)
        grant->status = grant_access(&object->record);
}

CUresult arena_allow_peer(CUdevice device, CUdevice peer) {
    if (MAX(device, peer) >= DEVICES_MAX)
        return CUDA_SUCCESS;
    struct peer_grant grant = {.device = (uint64_t)device};
    peers[device] |= 1ULL << peer;
    objects_visit(grant_to_peers, &grant);
    return grant.status;
}

static int give_gaps(struct free_ranges *ranges, enum record_type type, uint64_t start) {
    AUTO_FREE struct object **objects = NULL;
    size_t count = 0;
    TRY(objects_by_address(1U << type, &objects, &count));
    uint64_t end = start + arena_size;
    for (size_t i = 0; i < count; i++) {
        const struct record *record = &objects[i]->record;
        if (record->handle < start || record->handle > end ||
            record->memory.size > end - record->handle)
            return fail(OUTCOME_DAMAGED, "the log has a %s out of place", record_type_name(type));
        give(ranges, start, record->handle - start);
        start = record->handle + round_up(record->memory.size, PAGE_BYTES);
    }
    give(ranges, start, end - start);
    return 0;
}

int arena_adopt(void) {
    TRY(give_gaps(&free_for_regions, RECORD_REGION, arena_start));
    return give_gaps(&free_for_pinned, RECORD_PINNED, arena_start + arena_size);
}

static int replay_arena(struct object *arena) {
    return reserve(arena->record.handle, arena->record.memory.size);
}

static int replay_region(struct object *region) {
    if (region->record.memory.device >= DEVICES_MAX)
        return fail(OUTCOME_DAMAGED, "the log has memory on no possible device");
    region->record.memory.flags &= ~(uint64_t)REGION_IMPORTED;
    return driver_check(map(&region->record), "mapping device memory");
}

const struct kind arena_kind = {.replay = replay_arena};
const struct kind region_kind = {.replay = replay_region, .forget = forget_region};
