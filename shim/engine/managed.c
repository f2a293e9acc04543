/* Managed memory cannot be had again at the same address, and the host may use it at any time. So
 * it keeps its context, and only its pages leave the GPU. They come back as they are used. */
#include "shim/engine/steps.h"

static void evict(uint64_t address, CUcontext context) {
    size_t size = 0;
    if (driver.cuCtxSetCurrent(context) == CUDA_SUCCESS &&
        driver.cuMemGetAddressRange_v2(NULL, &size, address) == CUDA_SUCCESS &&
        driver.cuMemPrefetchAsync_v2(address, size,
                                     (CUmemLocation){.type = CU_MEM_LOCATION_TYPE_HOST}, 0,
                                     NULL) == CUDA_SUCCESS)
        (void)driver.cuStreamSynchronize(NULL);
}

void managed_evict(void) {
    obstacles_visit(OBSTACLE_MANAGED, evict);
}
