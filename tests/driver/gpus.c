#include "tests/driver/gpus.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>

#include "tests/driver/setting.h"

static struct host host;
static unsigned places[DEVICES_MAX]; /* of each device, among the host's GPUs */
static int visible_count;

static struct gpu default_gpu(unsigned serial) {
    return (struct gpu){serial, CAPABILITY, serial + 1, "Simulated GPU"};
}

/* An empty field leaves the number as it is. */
static bool read_field(char **rest, unsigned *number) {
    char *field = strsep(rest, ":"), *end;
    if (!field || !*field)
        return true;
    *number = (unsigned)strtoul(field, &end, 10);
    return !*end && *number <= UINT8_MAX;
}

static bool read_gpu(char *text, unsigned serial, struct gpu *ret_gpu) {
    if (!read_field(&text, &serial))
        return false;
    *ret_gpu = default_gpu(serial);
    const char *name = strsep(&text, ":");
    if (name && *name)
        (void)snprintf(ret_gpu->name, sizeof ret_gpu->name, "%s", name);
    return read_field(&text, &ret_gpu->capability) && read_field(&text, &ret_gpu->bus) && !text;
}

/* The files have no driver, so ENXIO means that the process was allowed to open one. */
static void drop_forbidden(struct host *found) {
    AUTO_FREE char *stem = setting_text("SIMCUDA_NODES");
    unsigned kept = 0;
    for (unsigned place = 0; stem && place < found->count; place++) {
        char path[PATH_MAX];
        (void)snprintf(path, sizeof path, "%s%u", stem, found->gpus[place].serial);
        AUTO_CLOSE int fd = open(path, O_RDWR | O_CLOEXEC);
        if (fd >= 0 || errno == ENXIO)
            found->gpus[kept++] = found->gpus[place];
    }
    if (stem)
        found->count = kept;
}

static struct host read_host(void) {
    struct host found = {.memory = setting_number("SIMCUDA_MEMORY", 16 * GIB, 1024 * GIB),
                         .is_exclusive = setting_number("SIMCUDA_EXCLUSIVE", 0, 1)};
    AUTO_FREE char *list = setting_text("SIMCUDA_GPUS");
    uint64_t plain_count = list ? 0 : setting_number("SIMCUDA_DEVICES", 1, DEVICES_MAX);
    for (; found.count < plain_count; found.count++)
        found.gpus[found.count] = default_gpu(found.count);
    for (char *rest = list; rest; found.count++)
        if (found.count == DEVICES_MAX ||
            !read_gpu(strsep(&rest, ","), found.count, &found.gpus[found.count]))
            setting_reject("SIMCUDA_GPUS", setting_text("SIMCUDA_GPUS"));
    drop_forbidden(&found);
    return found;
}

CUuuid gpu_uuid(const struct gpu *gpu) {
    CUuuid uuid = {"simulated-gpu-"};
    uuid.bytes[0] = (char)('s' + gpu->serial);
    uuid.bytes[sizeof uuid.bytes - 1] = (char)gpu->serial;
    return uuid;
}

static bool uuid_starts_with(const struct gpu *gpu, const char *prefix) {
    char text[41] = "GPU", *end = text + strlen(text);
    CUuuid uuid = gpu_uuid(gpu);
    for (size_t i = 0; i < sizeof uuid.bytes; i++) {
        bool starts_group = i % 2 == 0 && i != 2 && i <= 10;
        end += sprintf(end, "%s%02x", starts_group ? "-" : "", (uint8_t)uuid.bytes[i]);
    }
    return strlen(prefix) > strlen("GPU-") && strncasecmp(text, prefix, strlen(prefix)) == 0;
}

/* Returns host.count if the word names no GPU. */
static unsigned place_named(const char *word) {
    char *end;
    unsigned long index = strtoul(word, &end, 10);
    if (end != word)
        return (unsigned)MIN(index, host.count);
    unsigned place = 0;
    while (place < host.count && !uuid_starts_with(&host.gpus[place], word))
        place++;
    return place;
}

/* As on the real driver, the list ends at a word that names no GPU, and a repeat is an error. */
static CUresult choose_visible(const char *setting) {
    AUTO_FREE char *list = duplicate(setting, strlen(setting) + 1);
    unsigned seen = 0;
    for (char *rest = list; rest;) {
        unsigned place = place_named(strsep(&rest, ","));
        if (place == host.count)
            break;
        REQUIRE(!(seen & 1U << place), INVALID_DEVICE);
        seen |= 1U << place;
        places[visible_count++] = place;
    }
    return CUDA_SUCCESS;
}

CUresult gpus_find(void) {
    host = read_host();
    visible_count = 0;
    const char *setting = getenv("CUDA_VISIBLE_DEVICES");
    CHECK(choose_visible(setting ? setting : "0,1,2,3,4,5,6,7"));
    return visible_count ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

static bool has_uuid(const struct gpu *gpu, CUuuid uuid) {
    return memcmp(gpu_uuid(gpu).bytes, uuid.bytes, sizeof uuid.bytes) == 0;
}

static CUresult find_heir(const struct gpu *old, const CUcheckpointGpuPair *pairs, unsigned count,
                          const struct host *now, unsigned *ret_place) {
    unsigned pair = 0;
    while (pair < count && !has_uuid(old, pairs[pair].oldUuid))
        pair++;
    REQUIRE(!count || pair < count, INVALID_VALUE);
    CUuuid wanted = count ? pairs[pair].newUuid : gpu_uuid(old);
    for (unsigned place = 0; place < now->count; place++) {
        const struct gpu *gpu = &now->gpus[place];
        if (has_uuid(gpu, wanted) && gpu->capability == old->capability &&
            strcmp(gpu->name, old->name) == 0)
            return ANSWER(ret_place, place);
    }
    return CUDA_ERROR_INVALID_VALUE;
}

CUresult gpus_move(const CUcheckpointGpuPair *pairs, unsigned count) {
    REQUIRE(!count || count == host.count, INVALID_VALUE);
    struct host now = read_host();
    unsigned heirs[DEVICES_MAX] = {0}, taken = 0;
    for (unsigned place = 0; place < host.count; place++) {
        CHECK(find_heir(&host.gpus[place], pairs, count, &now, &heirs[place]));
        REQUIRE(!(taken & 1U << heirs[place]), INVALID_VALUE);
        taken |= 1U << heirs[place];
    }
    for (CUdevice device = 0; device < visible_count; device++)
        places[device] = heirs[places[device]];
    host = now;
    return CUDA_SUCCESS;
}

const struct host *gpus_host(void) {
    return &host;
}

int gpus_visible(void) {
    return visible_count;
}

CUresult device_check(CUdevice device) {
    REQUIRE(device >= 0 && device < visible_count, INVALID_DEVICE);
    return CUDA_SUCCESS;
}

const struct gpu *gpu_of(CUdevice device) {
    return &host.gpus[places[device]];
}

CUresult gpu_device(unsigned serial, CUdevice *ret_device) {
    for (CUdevice device = 0; device < visible_count; device++)
        if (gpu_of(device)->serial == serial)
            return ANSWER(ret_device, device);
    return CUDA_ERROR_INVALID_DEVICE;
}
