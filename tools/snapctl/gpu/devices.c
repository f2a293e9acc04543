#include "tools/snapctl/gpu/devices.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

#include "tools/snapctl/base/caller.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/preload.h"
#include "tools/snapctl/base/procfs.h"

#define VISIBLE_VARIABLE "CUDA_VISIBLE_DEVICES"
#define QUEUES_VARIABLE "CUDA_DEVICE_MAX_CONNECTIONS"

static bool is_prepared;
static char *visible, *queues; /* as they were */

struct uuid_text uuid_text(struct gpu_uuid uuid) {
    struct uuid_text result = {"GPU"};
    char *end = result.text + strlen(result.text);
    for (size_t i = 0; i < sizeof uuid.bytes; i++)
        end += sprintf(end, "%s%02x", i == 0 || i == 4 || i == 6 || i == 8 || i == 10 ? "-" : "",
                       uuid.bytes[i]);
    return result;
}

bool uuid_parse(const char *text, struct gpu_uuid *ret_uuid) {
    text += strspn(text, " ");
    if (strncasecmp(text, "GPU", strlen("GPU")) == 0)
        text += strlen("GPU");
    for (size_t i = 0; i < sizeof ret_uuid->bytes; i++, text += 2) {
        text += *text == '-';
        if (!isxdigit((unsigned char)text[0]) || !isxdigit((unsigned char)text[1]))
            return false;
        ret_uuid->bytes[i] = (unsigned char)strtoul((char[]){text[0], text[1], '\0'}, NULL, 16);
    }
    return !text[strspn(text, " ")];
}

/* Returns the old value, which the caller frees. */
static char *replace_variable(const char *name, const char *value) {
    const char *old = getenv(name);
    char *copy = old ? must(strdup(old)) : NULL;
    (void)preload_set_variable(name, value);
    return copy;
}

void gpus_prepare(void) {
    if (is_prepared)
        return;
    is_prepared = true;
    /* One hardware queue fills the link, and such a context takes half as long to make and end. */
    queues = replace_variable(QUEUES_VARIABLE, "1");
    /* The driver shows a MIG instance only to a process that names it. */
    if (!strstr(getenv(VISIBLE_VARIABLE) ?: "", "MIG-"))
        visible = replace_variable(VISIBLE_VARIABLE, NULL);
}

void gpus_unprepare(void) {
    if (is_prepared)
        (void)preload_set_variable(QUEUES_VARIABLE, queues);
    if (visible)
        (void)preload_set_variable(VISIBLE_VARIABLE, visible);
    free(TAKE(queues));
    free(TAKE(visible));
    is_prepared = false;
}

const char *gpus_visible(void) {
    return visible;
}

static int read_gpu(int index, struct gpu *gpu) {
    size_t bytes;
    TRY(DRIVER_CALL(cuDeviceGet, &gpu->device, index));
    TRY(DRIVER_CALL(cuDeviceGetUuid_v2, (CUuuid *)&gpu->uuid, gpu->device));
    TRY(DRIVER_CALL(cuDeviceGetName, gpu->name, sizeof gpu->name, gpu->device));
    TRY(DRIVER_CALL(cuDeviceGetPCIBusId, gpu->bus, sizeof gpu->bus, gpu->device));
    TRY(DRIVER_CALL(cuDeviceTotalMem_v2, &bytes, gpu->device));
    gpu->bytes = bytes;
    return driver_capability(gpu->device, &gpu->capability);
}

int gpus_read(struct gpus *ret_gpus) {
    int count;
    TRY(driver_start());
    TRY(DRIVER_CALL(cuDeviceGetCount, &count));
    ret_gpus->count = (size_t)MIN(count, CONTROL_GPUS_MAX);
    for (size_t i = 0; i < ret_gpus->count; i++)
        TRY(read_gpu((int)i, &ret_gpus->items[i]));
    return 0;
}

int gpus_find(struct gpu_uuid uuid, CUdevice *ret_device) {
    struct gpus gpus;
    TRY(gpus_read(&gpus));
    for (size_t i = 0; i < gpus.count; i++) {
        if (memcmp(&gpus.items[i].uuid, &uuid, sizeof uuid) == 0) {
            *ret_device = gpus.items[i].device;
            return 0;
        }
    }
    return fail(OUTCOME_REFUSED, "snapctl cannot see %s; run it where that GPU is attached",
                uuid_text(uuid).text);
}

/* The driver names a GPU's device file there. A container that is not shown the GPU at all is kept
 * from it by its control group, and so are we. */
static int try_device_file(void *bus) {
    static const char key[] = "Device Minor:";
    AUTO_FREE char *name = text_format("/proc/driver/nvidia/gpus/%s/information", (char *)bus);
    AUTO_FCLOSE FILE *file = fopen(name, "re");
    for (char line[256]; file && fgets(line, sizeof line, file);) {
        if (!text_starts_with(line, key))
            continue;
        struct short_text path = short_text("/dev/nvidia%ld", strtol(line + strlen(key), NULL, 10));
        if (faccessat(AT_FDCWD, path.text, R_OK | W_OK, AT_EACCESS) < 0)
            return fail(OUTCOME_REFUSED, "you cannot open the GPU %s: %s", path.text,
                        strerror(errno));
    }
    return 0;
}

int gpus_check_allowed(CUdevice device) {
    char bus[sizeof((struct gpu){0}).bus];
    if (!caller)
        return 0;
    TRY(DRIVER_CALL(cuDeviceGetPCIBusId, bus, sizeof bus, device));
    for (char *at = bus; *at; at++)
        *at = (char)tolower(*at);
    return as_caller(try_device_file, bus);
}

json_t *gpus_json(const struct gpus *gpus) {
    json_t *array = json_array();
    for (const struct gpu *gpu = gpus->items; gpu < gpus->items + gpus->count; gpu++)
        json_add(array, json_pack("{sssssssiso}", "uuid", uuid_text(gpu->uuid).text, "name",
                                  gpu->name, "bus", gpu->bus, "capability", (int)gpu->capability,
                                  "bytes", json_count(gpu->bytes)));
    return array;
}

static bool gpu_from_json(json_t *json, struct gpu *ret_gpu) {
    const char *uuid, *name, *bus;
    *ret_gpu = (struct gpu){0};
    if (json_unpack(json, "{sssssssisI}", "uuid", &uuid, "name", &name, "bus", &bus, "capability",
                    &ret_gpu->capability, "bytes", &ret_gpu->bytes) < 0)
        return false;
    (void)snprintf(ret_gpu->name, sizeof ret_gpu->name, "%s", name);
    (void)snprintf(ret_gpu->bus, sizeof ret_gpu->bus, "%s", bus);
    return uuid_parse(uuid, &ret_gpu->uuid) && strcmp(uuid_text(ret_gpu->uuid).text, uuid) == 0;
}

int gpus_from_json(const json_t *json, struct gpus *ret_gpus) {
    ret_gpus->count = json_array_size(json);
    bool sound = json_is_array(json) && ret_gpus->count <= CONTROL_GPUS_MAX;
    for (size_t i = 0; sound && i < ret_gpus->count; i++)
        sound = gpu_from_json(json_array_get(json, i), &ret_gpus->items[i]);
    return sound ? 0 : fail(OUTCOME_DAMAGED, "the snapshot's list of GPUs is malformed");
}
