#include "shim/objects/memory/lease.h"

#include "common/base/util.h"
#include "hooks.h"
#include "shim/core/errno_cancel_guard.h"
#include "shim/objects/context/context.h"

static struct {
    pthread_mutex_t lock;
    pthread_cond_t ended;
    bool is_held;
    atomic_uint taken_count;
    struct block {
        CUdeviceptr address;
        uint64_t size;
    } blocks[DEVICES_MAX];
} lease = {.lock = PTHREAD_MUTEX_INITIALIZER, .ended = PTHREAD_COND_INITIALIZER};

static void give_back(struct block *block) {
    (void)driver.cuMemUnmap(block->address, block->size);
    (void)driver.cuMemAddressFree(block->address, block->size);
    *block = (struct block){0};
}

/* cuMemFree would wait for the program's work, and hold up its calls meanwhile. */
static int map(CUdevice device, const struct block *block) {
    CUmemGenericAllocationHandle memory;
    TRY(driver_check(driver_create_memory(device, block->size, &memory), "cuMemCreate"));
    int result = DRIVER_CALL(cuMemMap, block->address, block->size, 0, memory, 0);
    (void)driver.cuMemRelease(memory);
    TRY(result);
    CUmemAccessDesc access = {{.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device},
                              CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    return DRIVER_CALL(cuMemSetAccess, block->address, block->size, &access, 1);
}

uint64_t lease_take(CUdevice device, uint64_t most, uint64_t *ret_address) {
    size_t free_bytes = 0, total;
    (void)driver.cuMemGetInfo_v2(&free_bytes, &total);
    struct block block = {.size = MIN(most, free_bytes / 2) / GRANULE * GRANULE};
    if (!block.size || DRIVER_CALL(cuMemAddressReserve, &block.address, block.size, 0, 0, 0) < 0)
        return 0;
    if (map(device, &block) < 0) {
        give_back(&block);
        return 0;
    }
    LOCK_SCOPE(&lease.lock);
    lease.blocks[device] = block;
    lease.is_held = true;
    lease.taken_count++;
    *ret_address = block.address;
    return block.size;
}

void lease_end(void) {
    LOCK_SCOPE(&lease.lock);
    if (!lease.is_held)
        return;
    RELAXED_SCOPE();
    for (struct block *block = lease.blocks; block < lease.blocks + DEVICES_MAX; block++)
        if (block->size)
            give_back(block);
    lease.is_held = false;
    pthread_cond_broadcast(&lease.ended);
}

void lease_await(void) {
    PRESERVE_THREAD_STATE();
    LOCK_SCOPE(&lease.lock);
    while (lease.is_held)
        pthread_cond_wait(&lease.ended, &lease.lock);
}

/* A lease may have ended between the call's failure and now. */
bool lease_may_be_cause(void) {
    static _Thread_local unsigned awaited_count;
    unsigned count = lease.taken_count;
    if (count == awaited_count)
        return false;
    lease_await();
    awaited_count = count;
    return true;
}

CUresult hook_cuMemGetInfo_v2(size_t *free, size_t *total) {
    LOCK_SCOPE(&lease.lock);
    CUresult status = driver.cuMemGetInfo_v2(free, total);
    CUdevice device;
    if (status == CUDA_SUCCESS && free && lease.is_held &&
        driver.cuCtxGetDevice(&device) == CUDA_SUCCESS && device < DEVICES_MAX)
        *free += lease.blocks[device].size;
    return status;
}
