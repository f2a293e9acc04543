#include "common/gpu/driver.h"

#include <dlfcn.h>

#include "common/base/loaded_libraries.h"
#include "common/base/util.h"

HOT_DATA struct driver driver;

static void *_Atomic library;
static struct code_range { uintptr_t start, end; } code;
static char release[32]; /* found at load: later, a parked thread may hold the loader's lock */

static struct code_range segment_around(const void *address) {
    struct dl_phdr_info holder;
    if (!library_at(address, &holder))
        return (struct code_range){0};
    const Elf64_Phdr *segment = library_segment(&holder, PT_LOAD, (uintptr_t)address);
    uintptr_t start = holder.dlpi_addr + segment->p_vaddr;
    return (struct code_range){start, start + segment->p_memsz};
}

/* The driver's file is named libcuda.so.RELEASE, and libcuda.so.1 links to it. */
static void find_release(const void *address, char ret_release[sizeof release]) {
    Dl_info found;
    AUTO_FREE char *path = dladdr(address, &found) ? realpath(found.dli_fname, NULL) : NULL;
    const char *suffix = path ? strstr(basename(path), ".so.") : NULL;
    suffix = suffix ? suffix + strlen(".so.") : "";
    (void)snprintf(ret_release, sizeof release, "%s", strchr(suffix, '.') ? suffix : "");
}

void *driver_load(enum driver_loading loading, void *(*lookup)(void *, const char *)) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    if (library)
        return library;

    /* No lock is held around the loader: a constructor may come here holding the loader's own. */
    void *handle =
        dlopen("libcuda.so.1", RTLD_LAZY | (loading == DRIVER_IF_PRESENT ? RTLD_NOLOAD : 0));
    if (!handle)
        return NULL;
    struct driver found;
#define DRIVER_ENTRY(name, parameters) *(void **)&found.name = lookup(handle, #name);
#include "driver_entries.h"
#undef DRIVER_ENTRY
    (void)dlerror();
    struct code_range range = segment_around((void *)found.cuInit);
    char found_release[sizeof release] = "";
    find_release((void *)range.start, found_release);

    LOCK_SCOPE(&lock);
    if (!library) {
        driver = found;
        code = range;
        COPY_TEXT(release, found_release);
        library = handle;
    }
    return library;
}

bool driver_owns_code(const void *address) {
    return (uintptr_t)address >= code.start && (uintptr_t)address < code.end;
}

bool driver_explain(CUresult status, const char *call) {
    const char *name = NULL;
    if (driver.cuGetErrorName(status, &name) != CUDA_SUCCESS)
        name = "an unknown error";
    if (status == CUDA_ERROR_OUT_OF_MEMORY)
        failure_set("%s ran out of memory", call);
    else
        failure_set("%s failed with %s (%d)", call, name, (int)status);
    return status == CUDA_ERROR_OUT_OF_MEMORY;
}

int driver_capability(CUdevice device, unsigned *ret_capability) {
    int major = 0, minor = 0;
    TRY(DRIVER_CALL(cuDeviceGetAttribute, &major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                    device));
    TRY(DRIVER_CALL(cuDeviceGetAttribute, &minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
                    device));
    *ret_capability = (unsigned)(major * 10 + minor);
    return 0;
}

void driver_release(char ret_release[32]) {
    memcpy(ret_release, release, sizeof release);
}

bool driver_supports(CUdevice device, CUdevice_attribute feature) {
    int value = 0;
    return driver.cuDeviceGetAttribute(&value, feature, device) == CUDA_SUCCESS && value;
}

int driver_relax(void) {
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    return driver.cuThreadExchangeStreamCaptureMode(&mode) == CUDA_SUCCESS ? (int)mode : -1;
}

void driver_end_relaxing(const int *before) {
    CUstreamCaptureMode mode = *before;
    if (*before >= 0)
        (void)driver.cuThreadExchangeStreamCaptureMode(&mode);
}

void driver_end_stream(CUstream stream) {
    if (!stream)
        return;
    (void)driver.cuStreamSynchronize(stream);
    (void)driver.cuStreamDestroy_v2(stream);
}

CUmemAllocationProp driver_memory_properties(CUdevice device) {
    CUmemAllocationProp properties = {
        .type = CU_MEM_ALLOCATION_TYPE_PINNED,
        .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device},
        .allocFlags.gpuDirectRDMACapable =
            driver_supports(device, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED),
    };
    if (driver_supports(device, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED))
        properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    if (driver_supports(device, CU_DEVICE_ATTRIBUTE_MEM_DECOMPRESS_ALGORITHM_MASK))
        properties.allocFlags.usage = CU_MEM_CREATE_USAGE_HW_DECOMPRESS;
    return properties;
}

CUresult driver_create_memory(CUdevice device, uint64_t size,
                              CUmemGenericAllocationHandle *ret_memory) {
    CUmemAllocationProp properties = driver_memory_properties(device);
    return driver.cuMemCreate(ret_memory, size, &properties, 0);
}
