#include "shim/objects/memory/host_vmm.h"

#include <fcntl.h>
#include <search.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/base/numa.h"
#include "common/base/util.h"
#include "hooks.h"
#include "shim/core/set_aside.h"
#include "shim/objects/context/context.h"
#include "shim/objects/context/stream_capture.h"
#include "shim/objects/ipc/descriptor.h"
#include "shim/objects/memory/arena.h"
#include "shim/objects/memory/pinned.h"

#define MAGIC 0x4870616e73757067 /* "gpusnapH" */

/* It follows the pages in the file, for an importer. */
struct label {
    uint64_t magic;
    CUmemAllocationProp properties;
};

struct memory {
    uint64_t handle, size, retains, mappings;
    int fd;
    CUmemAllocationProp properties;
};

struct mapping {
    struct record range; /* first, for tsearch */
    struct memory *memory;
    bool continues;
    unsigned char access[DEVICES_MAX + 1]; /* the last is the host's */
};

/* Whoever changes the mappings also holds context_lifetime_lock throughout, so that no context ends
 * between its being chosen and a registration. Unregistering waits for queued work, which may be
 * waiting for another thread. So this one is never held over a driver call. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct handle_map memories;
static void *_Atomic mappings;

static struct memory *memory_of(CUmemGenericAllocationHandle handle) {
    return handle_map_get(&memories, (void *)handle);
}

bool host_vmm_has(CUmemGenericAllocationHandle handle) {
    return memory_of(handle) != NULL;
}

/* Takes over the descriptor if it succeeds. */
static bool add_memory(int *fd, uint64_t size, const CUmemAllocationProp *properties,
                       CUmemGenericAllocationHandle *ret_handle) {
    AUTO_FREE struct memory *memory = arena_open() ? malloc(sizeof *memory) : NULL;
    LOCK_SCOPE(&lock);
    uint64_t handle = memory && handle_map_reserve(&memories) ? arena_take_handle() : 0;
    if (!handle)
        return false;
    *memory = (struct memory){handle, size, .retains = 1, .fd = *fd, .properties = *properties};
    handle_map_put(&memories, (void *)handle, TAKE(memory));
    *fd = -1;
    *ret_handle = handle;
    return true;
}

static bool is_host(const CUmemLocation *location) {
    return location->type == CU_MEM_LOCATION_TYPE_HOST ||
           location->type == CU_MEM_LOCATION_TYPE_HOST_NUMA;
}

bool host_vmm_create(const CUmemAllocationProp *properties, size_t size,
                     CUmemGenericAllocationHandle *ret_handle) {
    const struct object *context = context_current();
    if (!is_host(&properties->location) || !context || !pinned_has_one_address(context) ||
        !exports_are_ours(properties->requestedHandleTypes) || properties->allocFlags.usage)
        return false;
    struct label label = {MAGIC, *properties};
    label.properties.requestedHandleTypes = 0;
    AUTO_CLOSE int fd = memfd_create("gpusnap-host-memory", MFD_CLOEXEC);
    return pwrite(fd, &label, sizeof label, (off_t)size) == sizeof label &&
           descriptor_set_aside(&fd) && add_memory(&fd, size, properties, ret_handle);
}

bool host_vmm_import(int fd, CUmemGenericAllocationHandle *ret_handle) {
    struct label label;
    off_t size = descriptor_read_label(fd, &label, sizeof label);
    if (size <= 0 || label.magic != MAGIC)
        return false;
    AUTO_CLOSE int own = fcntl(fd, F_DUPFD_CLOEXEC, 0);
    (void)descriptor_set_aside(&own);
    return own >= 0 && add_memory(&own, (uint64_t)size, &label.properties, ret_handle);
}

static void free_if_unused(struct memory *memory) {
    if (memory->retains || memory->mappings)
        return;
    handle_map_remove(&memories, (void *)memory->handle, memory);
    arena_give_handle(memory->handle);
    (void)close(memory->fd);
    free(memory);
}

CUresult host_vmm_release(CUmemGenericAllocationHandle handle) {
    LOCK_SCOPE(&lock);
    struct memory *memory = memory_of(handle);
    if (!memory->retains)
        return CUDA_ERROR_INVALID_VALUE;
    memory->retains--;
    free_if_unused(memory);
    return CUDA_SUCCESS;
}

CUresult host_vmm_export(CUmemGenericAllocationHandle handle, CUmemAllocationHandleType type,
                         int *ret_fd) {
    const struct memory *memory = memory_of(handle);
    if (!ret_fd || !type || type != memory->properties.requestedHandleTypes)
        return CUDA_ERROR_INVALID_VALUE;
    *ret_fd = fcntl(memory->fd, F_DUPFD_CLOEXEC, 0);
    return *ret_fd < 0 ? CUDA_ERROR_OPERATING_SYSTEM : CUDA_SUCCESS;
}

CUresult host_vmm_properties(CUmemGenericAllocationHandle handle, CUmemAllocationProp *ret) {
    if (ret)
        *ret = memory_of(handle)->properties;
    return ret ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

static struct mapping *find(uint64_t address, uint64_t size) {
    struct mapping **found = tfind(&(struct record){.handle = address, .memory.size = size},
                                   (void **)&mappings, records_compare_ranges);
    return found ? *found : NULL;
}

static uint64_t end_of(const struct mapping *mapping) {
    return mapping->range.handle + mapping->range.memory.size;
}

/* A copy may not span two registrations, so mappings that continue each other share one. */
static const struct mapping *previous_in_run(const struct mapping *mapping) {
    return mapping->continues ? find(mapping->range.handle - 1, 1) : NULL;
}

static uint64_t run_start(const struct mapping *mapping) {
    while (previous_in_run(mapping))
        mapping = previous_in_run(mapping);
    return mapping->range.handle;
}

static uint64_t run_end(const struct mapping *mapping) {
    for (const struct mapping *next; (next = find(end_of(mapping), 1)) && next->continues;)
        mapping = next;
    return end_of(mapping);
}

/* With no context it succeeds, and is done when one is made. */
static CUresult set_registered(const struct mapping *mapping, bool is_wanted) {
    uint64_t start = mapping ? run_start(mapping) : 0;
    const struct object *context = mapping ? context_any() : NULL;
    if (!context || pinned_is_registered(start) == is_wanted)
        return CUDA_SUCCESS;
    CUresult status = driver.cuCtxPushCurrent_v2(context->real);
    if (status != CUDA_SUCCESS)
        return status;
    RELAXED_SCOPE();
    status =
        is_wanted
            ? hook_cuMemHostRegister_v2((void *)start, run_end(mapping) - start,
                                        CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP)
            : hook_cuMemHostUnregister((void *)start);
    (void)driver.cuCtxPopCurrent_v2(&(CUcontext){0});
    return status == CUDA_ERROR_OPERATING_SYSTEM ? CUDA_ERROR_OUT_OF_MEMORY : status;
}

static void register_each(const void *node, VISIT order, int depth) {
    (void)depth;
    const struct mapping *mapping = *(struct mapping *const *)node;
    if ((order == postorder || order == leaf) && !previous_in_run(mapping))
        (void)set_registered(mapping, true);
}

void host_vmm_register_again(void) {
    LOCK_SCOPE(&context_lifetime_lock);
    twalk(mappings, register_each);
}

static struct mapping *add_mapping(const struct mapping *draft) {
    LOCK_SCOPE(&lock);
    AUTO_FREE struct mapping *mapping = malloc(sizeof *mapping);
    if (mapping)
        *mapping = *draft;
    if (!mapping || !tsearch(mapping, (void **)&mappings, records_compare_ranges))
        return NULL;
    mapping->memory->mappings++;
    return TAKE(mapping);
}

/* Leaves the range as the driver keeps one that is only reserved. */
static void remove_mapping(struct mapping *mapping) {
    (void)mmap((void *)mapping->range.handle, mapping->range.memory.size, PROT_NONE,
               MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    LOCK_SCOPE(&lock);
    tdelete(mapping, (void **)&mappings, records_compare_ranges);
    mapping->memory->mappings--;
    free_if_unused(mapping->memory);
    free(mapping);
}

static CUresult register_around(uint64_t address, uint64_t size) {
    CUresult status = set_registered(find(address - 1, 1), true);
    return status ? status : set_registered(find(address + size, 1), true);
}

static CUresult place(struct mapping *mapping, uint64_t offset) {
    const struct memory *memory = mapping->memory;
    void *start = (void *)mapping->range.handle;
    if (mmap(start, mapping->range.memory.size, PROT_READ | PROT_WRITE, MAP_FIXED | MAP_SHARED,
             memory->fd, (off_t)offset) != start)
        return CUDA_ERROR_OUT_OF_MEMORY;
    if (memory->properties.location.type == CU_MEM_LOCATION_TYPE_HOST_NUMA)
        node_prefer(start, mapping->range.memory.size, memory->properties.location.id);
    return set_registered(mapping, true);
}

CUresult host_vmm_map(CUmemGenericAllocationHandle handle, uint64_t address, uint64_t size,
                      uint64_t offset, bool continues) {
    LOCK_SCOPE(&context_lifetime_lock);
    struct memory *memory = memory_of(handle);
    if (!size || (address | size | offset) % GRANULE || offset > memory->size ||
        size > memory->size - offset || find(address, size))
        return CUDA_ERROR_INVALID_VALUE;
    const struct mapping *next = find(address + size, 1);
    CUresult status = set_registered(continues ? find(address - 1, 1) : NULL, false);
    if (status == CUDA_SUCCESS)
        status = set_registered(next && next->continues ? next : NULL, false);
    struct mapping draft = {{.handle = address, .memory.size = size}, memory, continues, {0}};
    struct mapping *mapping = status ? NULL : add_mapping(&draft);
    if (mapping && (status = place(mapping, offset)) == CUDA_SUCCESS)
        return status;
    if (mapping)
        remove_mapping(mapping);
    (void)register_around(address, size);
    return status ? status : CUDA_ERROR_OUT_OF_MEMORY;
}

uint64_t host_vmm_span(uint64_t address, uint64_t size, bool *ret_is_mapped) {
    *ret_is_mapped = false;
    if (!mappings || !size)
        return size;
    LOCK_SCOPE(&lock);
    uint64_t span = 0;
    const struct mapping *mapping;
    while (span < size && (mapping = find(address + span, 1)))
        span = end_of(mapping) - address;
    *ret_is_mapped = span > 0;
    while (!span && (mapping = find(address, size)))
        size = mapping->range.handle - address;
    return span ? MIN(span, size) : size;
}

static bool is_whole(uint64_t address, uint64_t size) {
    const struct mapping *first = find(address, 1), *last = find(address + size - 1, 1);
    return first && last && first->range.handle == address && end_of(last) == address + size;
}

CUresult host_vmm_unmap(CUdeviceptr address, size_t size) {
    LOCK_SCOPE(&context_lifetime_lock);
    CUresult status = is_whole(address, size) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
    for (struct mapping *mapping; !status && (mapping = find(address, size));)
        if ((status = set_registered(mapping, false)) == CUDA_SUCCESS)
            remove_mapping(mapping);
    CUresult around = register_around(address, size);
    return status ? status : around;
}

static size_t access_index(const CUmemLocation *location) {
    return is_host(location) ? DEVICES_MAX : (unsigned)location->id % DEVICES_MAX;
}

/* All can reach the pages from the start, so this only keeps the answer for cuMemGetAccess. */
CUresult host_vmm_set_access(CUdeviceptr address, size_t size, const CUmemAccessDesc *grants,
                             size_t count) {
    LOCK_SCOPE(&lock);
    if (!grants || !count || !is_whole(address, size))
        return CUDA_ERROR_INVALID_VALUE;
    for (struct mapping *mapping = find(address, 1);
         mapping && mapping->range.handle < address + size; mapping = find(end_of(mapping), 1))
        for (const CUmemAccessDesc *grant = grants; grant < grants + count; grant++)
            mapping->access[access_index(&grant->location)] = (unsigned char)grant->flags;
    return CUDA_SUCCESS;
}

bool host_vmm_find(uint64_t address, CUdeviceptr *ret_start, size_t *ret_size) {
    if (!mappings)
        return false;
    LOCK_SCOPE(&lock);
    const struct mapping *mapping = find(address, 1);
    if (mapping && ret_start)
        *ret_start = mapping->range.handle;
    if (mapping && ret_size)
        *ret_size = mapping->range.memory.size;
    return mapping != NULL;
}

bool host_vmm_retain(uint64_t address, CUmemGenericAllocationHandle *ret_handle) {
    if (!mappings || !ret_handle)
        return false;
    LOCK_SCOPE(&lock);
    const struct mapping *mapping = find(address, 1);
    if (mapping) {
        mapping->memory->retains++;
        *ret_handle = mapping->memory->handle;
    }
    return mapping != NULL;
}

bool host_vmm_access(uint64_t address, const CUmemLocation *location, unsigned long long *ret) {
    if (!mappings || !location || !ret)
        return false;
    LOCK_SCOPE(&lock);
    const struct mapping *mapping = find(address, 1);
    if (mapping)
        *ret = mapping->access[access_index(location)];
    return mapping != NULL;
}
