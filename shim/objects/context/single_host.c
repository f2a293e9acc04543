#include "shim/objects/context/single_host.h"

#include "hooks.h"
#include "shim/core/settings.h"

/* Its other values leave the choice to the driver. NCCL_NVLS_ENABLE=1 needs no such care, since
 * NCCL then does not ask. */
static bool hides_fabric(void) {
    return settings()->is_single_host && strcmp(setting_get("NCCL_MNNVL_ENABLE") ?: "", "1") != 0;
}

bool single_host_refuses(const CUmemAllocationProp *properties) {
    return properties && properties->requestedHandleTypes & CU_MEM_HANDLE_TYPE_FABRIC &&
           hides_fabric();
}

CUresult hook_cuDeviceGetAttribute(int *pi, CUdevice_attribute attrib, CUdevice dev) {
    CUresult status = driver.cuDeviceGetAttribute(pi, attrib, dev);
    if (status == CUDA_SUCCESS &&
        ((attrib == CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED && settings()->is_single_host) ||
         (attrib == CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED && hides_fabric())))
        *pi = 0;
    return status;
}
