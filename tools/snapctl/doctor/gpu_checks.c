/* The checks of the driver, its GPUs and the arena. */
#include <errno.h>
#include <sys/mman.h>

#include "common/base/loaded_libraries.h"
#include "common/settings/parse_values.h"
#include "tools/snapctl/base/preload.h"
#include "tools/snapctl/base/text.h"
#include "tools/snapctl/doctor/checks.h"
#include "tools/snapctl/gpu/driver.h"

#define OLDEST_MAJOR 7 /* the hash kernel is built for compute capability 7.5 and later */
#define OLDEST_MINOR 5
#define HOW_TO_INSTALL " (on Ubuntu, `sudo ubuntu-drivers install`)"

struct arena {
    uint64_t address, size;
};

struct gpu {
    char name[128];
    size_t bytes;
    int major, minor, has_vmm;
};

static int read_gpu(int ordinal, struct gpu *ret_gpu) {
    CUdevice device;
    TRY(DRIVER_CALL(cuDeviceGet, &device, ordinal));
    TRY(DRIVER_CALL(cuDeviceGetName, ret_gpu->name, sizeof ret_gpu->name, device));
    TRY(DRIVER_CALL(cuDeviceTotalMem_v2, &ret_gpu->bytes, device));
    TRY(DRIVER_CALL(cuDeviceGetAttribute, &ret_gpu->major,
                    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device));
    TRY(DRIVER_CALL(cuDeviceGetAttribute, &ret_gpu->minor,
                    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device));
    return DRIVER_CALL(cuDeviceGetAttribute, &ret_gpu->has_vmm,
                       CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, device);
}

static void check_gpu(struct doctor *doctor, int ordinal) {
    struct gpu gpu;
    if (read_gpu(ordinal, &gpu) < 0) {
        doctor_note(doctor, "gpu", VERDICT_FAIL, "see whether `nvidia-smi` works", "%d: %s",
                    ordinal, failure_text());
        return;
    }
    bool recent = gpu.major * 10 + gpu.minor >= OLDEST_MAJOR * 10 + OLDEST_MINOR;
    doctor_note(doctor, "gpu", gpu.has_vmm && recent ? VERDICT_OK : VERDICT_FAIL,
                "use one of compute capability 7.5 or later, with virtual memory management",
                "%d: %s, %s, compute capability %d.%d, %s virtual memory management", ordinal,
                gpu.name, size_text(gpu.bytes).text, gpu.major, gpu.minor,
                gpu.has_vmm ? "with" : "without");
}

static int start_driver(int *ret_version, int *ret_count) {
    TRY(driver_start());
    TRY(DRIVER_CALL(cuDriverGetVersion, ret_version));
    TRY(DRIVER_CALL(cuDeviceGetCount, ret_count));
    return *ret_count ? 0 : fail(OUTCOME_FAILED, "the driver sees no GPU");
}

/* A snapshot's own, or else the one that programs started from here would use. */
static int find_arena(const struct stored *stored, struct arena *ret_arena) {
    *ret_arena = (struct arena){ARENA_DEFAULT_ADDRESS, ARENA_DEFAULT_SIZE};
    for (size_t i = 0; stored && i < stored->log.count; i++) {
        const struct record *record = &stored->log.records[i];
        if (record->type == RECORD_ARENA) {
            *ret_arena = (struct arena){record->handle, record->memory.size};
            return 0;
        }
    }
    const char *setting = setting_get("GPUSNAP_ARENA");
    return setting ? parse_arena(setting, &ret_arena->address, &ret_arena->size) : 0;
}

/* Pinned memory takes as much again, after the device's. */
static int reserve_addresses(struct arena arena) {
    void *wanted = (void *)arena.address;
    void *got = mmap(wanted, 2 * arena.size, PROT_NONE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED_NOREPLACE, -1, 0);
    int error = got == MAP_FAILED ? errno : EEXIST;
    if (got != MAP_FAILED)
        (void)munmap(got, 2 * arena.size);
    if (got == wanted)
        return 0;
    return fail_errno(error, "cannot reserve %s of addresses at %s", size_text(2 * arena.size).text,
                      address_text(arena.address).text);
}

/* The driver takes the address as a hint. */
static int reserve_in_driver(struct arena arena) {
    CUdeviceptr got;
    TRY(DRIVER_CALL(cuMemAddressReserve, &got, arena.size, 0, arena.address, 0));
    TRY(DRIVER_CALL(cuMemAddressFree, got, arena.size));
    if (got != arena.address)
        return fail(OUTCOME_FAILED, "the driver reserved %s instead of %s", address_text(got).text,
                    address_text(arena.address).text);
    return 0;
}

static void note_arena(struct doctor *doctor, int result, struct arena arena) {
    if (result < 0)
        doctor_note(doctor, "arena", VERDICT_FAIL,
                    "lift `ulimit -v`, or move or shrink it with GPUSNAP_ARENA=ADDRESS,SIZE", "%s",
                    failure_text());
    else
        doctor_note(doctor, "arena", VERDICT_OK, NULL, "%s at %s can be reserved",
                    size_text(arena.size).text, address_text(arena.address).text);
}

static int find_home_for(const struct stored *stored, struct gpu *ret_gpu) {
    uint64_t needed_bytes = 0;
    int ordinal = 0;
    for (size_t i = 0; i < stored->log.count; i++) {
        const struct record *record = &stored->log.records[i];
        if (record->type == RECORD_REGION)
            needed_bytes += record->memory.size;
        if (record->type == RECORD_CONTEXT)
            ordinal = (int)record->context.device;
    }
    if (read_gpu(ordinal, ret_gpu) < 0)
        return fail(OUTCOME_REFUSED, "it needs GPU %d, but %s", ordinal, failure_text());
    if (needed_bytes > ret_gpu->bytes)
        return fail(OUTCOME_REFUSED, "it needs %s, but GPU %d has %s", size_text(needed_bytes).text,
                    ordinal, size_text(ret_gpu->bytes).text);
    return 0;
}

static void check_fit(struct doctor *doctor, unsigned version, const struct stored *stored) {
    const struct snapshot_info *info = stored->info;
    struct gpu gpu;
    if (find_home_for(stored, &gpu) < 0) {
        doctor_note(doctor, "fit", VERDICT_FAIL, "choose another GPU with CUDA_VISIBLE_DEVICES",
                    "%s", failure_text());
        return;
    }
    bool alike = strcmp(gpu.name, info->device_name) == 0 && version >= info->driver_version;
    doctor_note(doctor, "fit", alike ? VERDICT_OK : VERDICT_WARN,
                "its kernels may not load here; `snapctl verify ID --replay` tells for certain",
                "saved on %s with CUDA %s; this is %s with CUDA %s", info->device_name,
                cuda_version_text(info->driver_version).text, gpu.name,
                cuda_version_text(version).text);
}

void doctor_check_gpus(struct doctor *doctor, const struct stored *stored) {
    /* Before cuInit: if snapctl itself runs under the library, that takes the arena. */
    struct arena arena;
    bool reservable = find_arena(stored, &arena) == 0 && reserve_addresses(arena) == 0;
    if (!reservable)
        note_arena(doctor, -OUTCOME_FAILED, arena);

    int version, count;
    if (start_driver(&version, &count) < 0) {
        doctor_note(doctor, "driver", VERDICT_FAIL,
                    "install the NVIDIA driver" HOW_TO_INSTALL
                    ", or give this container a GPU with `docker run --gpus all`",
                    "%s", failure_text());
        if (reservable)
            note_arena(doctor, 0, arena);
        return;
    }
    doctor_note(doctor, "driver", driver.cuCtxRecordEvent ? VERDICT_OK : VERDICT_FAIL,
                "upgrade to a driver for CUDA 12.5 or later" HOW_TO_INSTALL, "CUDA %s%s",
                cuda_version_text((unsigned)version).text,
                driver.cuCtxRecordEvent ? "" : ", without cuCtxRecordEvent");
    if (driver.cuCtxRecordEvent && !driver.cuCheckpointProcessLock)
        doctor_note(doctor, "driver", VERDICT_WARN, "upgrade to driver 570 or later" HOW_TO_INSTALL,
                    "it has no checkpoint calls, which only `dump` and the driver engine need");
    for (int ordinal = 0; ordinal < count; ordinal++)
        check_gpu(doctor, ordinal);
    if (reservable)
        note_arena(doctor, library_is_loaded(LIBRARY_NAME) ? 0 : reserve_in_driver(arena), arena);
    if (stored)
        check_fit(doctor, (unsigned)version, stored);
}
