#include "shim/objects/memory/pinned.h"

#include <errno.h>
#include <inttypes.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/base/util.h"
#include "hooks.h"
#include "shim/core/blockers.h"
#include "shim/objects/context/context.h"
#include "shim/objects/context/stream_capture.h"
#include "shim/objects/memory/arena.h"

#define SLAB_SIZE (64 * MIB)
#define SMALL_BLOCK_MAX (64 * KIB)
#define RUN_BYTES_MAX (2 * MIB) /* one live block keeps all of its run */
#define ALLOCATION_FLAGS                                                                           \
    (CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP | CU_MEMHOSTALLOC_WRITECOMBINED)

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct handle_map slabs;
static struct handle_map blocks; /* pinned and registered, by address */

/* Small neighbours that a replay has registered as one, since each registration takes 50 us to make
 * and as long to end. It is in their `extra`, and changes under the lock. */
struct run {
    uint64_t start;
    size_t registered_count; /* of blocks that the program has not freed */
    size_t member_count, ended_count;
    struct range {
        uint64_t start, size;
    } ended[]; /* their pages stay pinned, so they cannot be handed out yet */
};

/* Shared, like the driver's pages, so that a fork copies nothing. Such mappings never merge, and a
 * process may have only so many, so blocks lie in large slabs that stay mapped. */
static int map_slab(uint64_t start) {
    LOCK_SCOPE(&lock);
    if (handle_map_get(&slabs, (void *)start))
        return 0;
    if (!handle_map_reserve(&slabs))
        return fail_memory();
    size_t size = MIN(SLAB_SIZE, arena_start + 2 * arena_size - start);
    void *got = mmap((void *)start, size, PROT_READ | PROT_WRITE,
                     MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED_NOREPLACE, -1, 0);
    if (got == (void *)start) {
        handle_map_put(&slabs, got, got);
        return 0;
    }
    int error = got == MAP_FAILED ? errno : EEXIST;
    if (got != MAP_FAILED)
        (void)munmap(got, size);
    return fail_errno(error, "cannot map pinned memory at 0x%" PRIx64 "-0x%" PRIx64, start,
                      start + size);
}

static int map_pages(const struct object *block) {
    uint64_t address = block->record.handle, end = address + block->record.memory.size;
    if (!arena_holds_pinned(address) || !arena_holds_pinned(end - 1))
        return fail(OUTCOME_DAMAGED, "a pinned block is out of place");
    for (address -= (address - arena_start - arena_size) % SLAB_SIZE; address < end;
         address += SLAB_SIZE)
        TRY(map_slab(address));
    return 0;
}

/* With those of the blocks after it, up to `size` bytes. */
static CUresult register_pages(const struct record *record, uint64_t size) {
    unsigned flags = record->memory.flags;
    if (record->type == RECORD_PINNED)
        flags = CU_MEMHOSTREGISTER_DEVICEMAP |
                (flags & CU_MEMHOSTALLOC_PORTABLE ? CU_MEMHOSTREGISTER_PORTABLE : 0);
    return driver.cuMemHostRegister_v2((void *)record->handle, size, flags);
}

static bool list_block(struct object *block) {
    LOCK_SCOPE(&lock);
    if (!handle_map_reserve(&blocks))
        return false;
    handle_map_put(&blocks, object_handle(block), block);
    return true;
}

static void forget_registered(struct object *block) {
    LOCK_SCOPE(&lock);
    handle_map_remove(&blocks, object_handle(block), block);
}

static void release_pages(uint64_t start, uint64_t size) {
    (void)madvise((void *)start, round_up(size, PAGE_BYTES), MADV_REMOVE);
    arena_give_pinned(start, size);
}

static void leave_run(struct object *block, bool has_ended) {
    LOCK_SCOPE(&lock);
    struct run *run = atomic_exchange(&block->extra, NULL);
    if (run && has_ended)
        run->ended[run->ended_count++] =
            (struct range){block->record.handle, block->record.memory.size};
    if (!run || --run->member_count)
        return;
    for (size_t i = 0; i < run->ended_count; i++)
        release_pages(run->ended[i].start, run->ended[i].size);
    free(run);
}

static void forget_pinned(struct object *block) {
    forget_registered(block);
    if (block->extra)
        leave_run(block, true);
    else
        release_pages(block->record.handle, block->record.memory.size);
}

/* Logs pages that have just been registered. */
static void log_block(const struct object *draft) {
    struct object *block = object_add(draft);
    if (block && !list_block(block))
        blocker_note(BLOCKER_NO_MEMORY, "pinned memory");
}

bool pinned_has_one_address(const struct object *context) {
    return driver_supports((CUdevice)context->record.context.device,
                           CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM);
}

/* Nothing is reserved for a slab, so an impossible size would be found out only by the OOM killer.
 */
static uint64_t host_memory_bytes(void) {
    return (uint64_t)sysconf(_SC_PHYS_PAGES) * PAGE_BYTES;
}

CUresult hook_cuMemHostAlloc(void **pp, size_t bytesize, unsigned int Flags) {
    struct object draft = {
        .record = {.type = RECORD_PINNED, .memory = {.size = bytesize, .flags = Flags}},
        .owner = context_current(),
    };
    if (pp && bytesize && !(Flags & ~(unsigned)ALLOCATION_FLAGS) && draft.owner &&
        pinned_has_one_address(draft.owner) && arena_open() &&
        bytesize <= MIN(arena_size, host_memory_bytes()))
        draft.record.handle = arena_take_pinned(bytesize);

    /* Addresses that turn out to be taken are not given back. */
    if (!pp || !draft.record.handle || map_pages(&draft) < 0) {
        CUresult status = driver.cuMemHostAlloc(pp, bytesize, Flags);
        if (status == CUDA_SUCCESS && pp && bytesize)
            blocker_add(BLOCKER_OUTSIDE_ARENA, (uintptr_t)*pp, "cuMemHostAlloc");
        return status;
    }
    CUresult status = register_pages(&draft.record, bytesize);
    if (status == CUDA_SUCCESS)
        log_block(&draft);
    else
        release_pages(draft.record.handle, bytesize);
    *pp = status ? NULL : object_handle(&draft);
    return status == CUDA_ERROR_OPERATING_SYSTEM ? CUDA_ERROR_OUT_OF_MEMORY : status;
}

CUresult hook_cuMemAllocHost_v2(void **pp, size_t bytesize) {
    return hook_cuMemHostAlloc(pp, bytesize, 0);
}

static struct object *block_at(const void *address, enum record_type type) {
    struct object *block = handle_map_get(&blocks, address);
    return block && block->record.type == type ? block : NULL;
}

bool pinned_is_registered(uint64_t address) {
    return block_at((void *)address, RECORD_REGISTERED) != NULL;
}

static uint64_t end_of(const struct object *block) {
    return block->record.handle + round_up(block->record.memory.size, PAGE_BYTES);
}

static struct object *small_block_around(uint64_t address) {
    struct object *block = NULL;
    for (uint64_t back = address % PAGE_BYTES; !block && back < SMALL_BLOCK_MAX; back += PAGE_BYTES)
        block = block_at((void *)(address - back), RECORD_PINNED);
    bool is_small = block && block->record.memory.size <= SMALL_BLOCK_MAX;
    return is_small && address < end_of(block) ? block : NULL;
}

bool pinned_find_small(uint64_t address, struct record *ret_block) {
    LOCK_SCOPE(&lock);
    const struct object *block = small_block_around(address);
    if (block)
        *ret_block = block->record;
    return block != NULL;
}

static size_t count_registered(struct run *run, int change) {
    LOCK_SCOPE(&lock);
    return run->registered_count += (size_t)change;
}

/* Unregistering waits for queued work, as the driver's own free does. A block that leaves its run
 * registered must do that itself. */
static CUresult unregister_pages(struct object *block) {
    struct run *run = block->extra;
    if (!run)
        return driver.cuMemHostUnregister(object_handle(block));
    CUresult status = captures_check_unsafe_call();
    if (status != CUDA_SUCCESS)
        return status;
    status = context_wait(block->owner, 0);
    if (status != CUDA_SUCCESS && status != CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)
        return status;
    if (count_registered(run, -1))
        return CUDA_SUCCESS;
    status = driver.cuMemHostUnregister((void *)run->start);
    if (status != CUDA_SUCCESS)
        count_registered(run, 1);
    return status;
}

CUresult hook_cuMemFreeHost(void *p) {
    struct object *block = block_at(p, RECORD_PINNED);
    if (!block)
        return driver.cuMemFreeHost(p);
    CUresult status = driver.cuCtxPushCurrent_v2(block->owner->real);
    if (status != CUDA_SUCCESS)
        return status;
    status = unregister_pages(block);
    CUcontext popped;
    (void)driver.cuCtxPopCurrent_v2(&popped);
    return object_destroyed(block, status);
}

static CUresult register_for_program(CUresult (*call)(void *, size_t, unsigned), void *address,
                                     size_t size, unsigned flags) {
    if (arena_holds_pinned((uintptr_t)address))
        return CUDA_ERROR_INVALID_VALUE;
    CUresult status = call(address, size, flags);
    struct object *context = status ? NULL : context_of_new_object("cuMemHostRegister");
    if (context)
        log_block(&(struct object){
            .record = {.type = RECORD_REGISTERED,
                       .handle = (uintptr_t)address,
                       .memory = {.size = size, .flags = flags}},
            .owner = context,
            .problem = (flags & CU_MEMHOSTREGISTER_IOMEMORY) || !pinned_has_one_address(context)
                           ? "registered memory whose device address would change"
                           : NULL,
        });
    return status;
}

CUresult hook_cuMemHostRegister(void *p, size_t bytesize, unsigned int Flags) {
    return register_for_program(driver.cuMemHostRegister, p, bytesize, Flags);
}

CUresult hook_cuMemHostRegister_v2(void *p, size_t bytesize, unsigned int Flags) {
    return register_for_program(driver.cuMemHostRegister_v2, p, bytesize, Flags);
}

CUresult hook_cuMemHostUnregister(void *p) {
    if (arena_holds_pinned((uintptr_t)p))
        return CUDA_ERROR_INVALID_VALUE;
    struct object *block = block_at(p, RECORD_REGISTERED);
    return object_destroyed(block, driver.cuMemHostUnregister(p));
}

CUresult hook_cuMemHostGetFlags(unsigned int *pFlags, void *p) {
    CUresult status =
        arena_holds((uintptr_t)p) ? CUDA_ERROR_INVALID_VALUE : driver.cuMemHostGetFlags(pFlags, p);
    CUdeviceptr start = 0;
    if (status != CUDA_SUCCESS || !arena_holds_pinned((uintptr_t)p) ||
        driver.cuPointerGetAttribute(&start, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, (uintptr_t)p))
        return status;
    struct record small;
    const struct record *block = pinned_find_small((uintptr_t)p, &small)
                                     ? &small
                                     : (struct record *)block_at((void *)start, RECORD_PINNED);
    if (block)
        *pFlags =
            CU_MEMHOSTALLOC_DEVICEMAP | /* the driver's PORTABLE is that of an earlier block */
            (block->memory.flags & CU_MEMHOSTALLOC_WRITECOMBINED);
    return status;
}

/* The small block at the address, if it may share a registration with this one. */
static struct object *neighbour_at(uint64_t address, const struct object *block) {
    struct object *other = small_block_around(address);
    bool is_alike = other && other->torn_down && other->owner == block->owner &&
                    other->record.memory.flags == block->record.memory.flags;
    return is_alike && address / RUN_BYTES_MAX == block->record.handle / RUN_BYTES_MAX ? other
                                                                                       : NULL;
}

static int register_run(struct object *block) {
    struct object *first = block, *last = block;
    size_t count = 1;
    for (struct object *other; (other = neighbour_at(first->record.handle - 1, block)); count++)
        first = other;
    for (struct object *other; (other = neighbour_at(end_of(last), block)); count++)
        last = other;
    AUTO_FREE struct run *run = malloc(sizeof *run + count * sizeof *run->ended);
    if (!run)
        return fail_memory();
    *run = (struct run){
        .start = first->record.handle, .registered_count = count, .member_count = count};
    uint64_t size = last->record.handle + last->record.memory.size - run->start;
    TRY(driver_check(register_pages(&first->record, size), "cuMemHostRegister"));
    for (struct object *member = first; count--; member = small_block_around(end_of(member))) {
        leave_run(member, false);
        member->extra = run;
        member->torn_down = false;
    }
    run = NULL;
    return 0;
}

/* A process that was suspended still has the pages. A new one gets them from the snapshot. */
static int replay_pinned(struct object *block, struct snapshot *snapshot) {
    if (!block_at(object_handle(block), RECORD_PINNED)) {
        TRY(map_pages(block));
        TRY(snapshot_read(snapshot, &block->record.content, 0, object_handle(block),
                          block->record.memory.size));
        TRY(list_block(block) ? 0 : fail_memory());
    }
    if (block->record.memory.size <= SMALL_BLOCK_MAX)
        return register_run(block);
    return driver_check(register_pages(&block->record, block->record.memory.size),
                        "cuMemHostRegister");
}

static int replay_registered(struct object *block) {
    if (!block_at(object_handle(block), RECORD_REGISTERED))
        return fail(OUTCOME_REFUSED, "the program had registered host memory of its own, which a "
                                     "new process does not have");
    return driver_check(register_pages(&block->record, block->record.memory.size),
                        "cuMemHostRegister");
}

const struct kind pinned_kind = {.replay_stored = replay_pinned, .forget = forget_pinned};
const struct kind registered_kind = {.replay = replay_registered, .forget = forget_registered};
