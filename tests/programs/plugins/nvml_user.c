/* Is linked to NVML, where most programs look its functions up. */
#include <stdint.h>

int nvmlInit_v2(void);
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **ret_device);
int nvmlDeviceGetMemoryInfo(void *device, uint64_t ret_total_free_used[3]);
__attribute__((visibility("default"))) int64_t total_memory(void);

static void *device;

__attribute__((constructor)) static void start(void) {
    if (nvmlInit_v2() == 0)
        (void)nvmlDeviceGetHandleByIndex_v2(0, &device);
}

int64_t total_memory(void) {
    uint64_t memory[3];
    int status = nvmlDeviceGetMemoryInfo(device, memory);
    return status ? -status : (int64_t)memory[0];
}
