#include "tools/snapctl/process/host.h"

#include "tools/snapctl/base/output.h"
#include "tools/snapctl/gpu/devices.h"
#include "tools/snapctl/process/cpu.h"

int host_describe(json_t **ret_section) {
    struct gpus gpus;
    TRY(gpus_read(&gpus));
    *ret_section = must(json_pack("{soso}", "cpu", cpu_describe(), "gpus", gpus_json(&gpus)));
    return 0;
}

static const char *or_unknown(const char *release) {
    return *release ? release : "of unknown release";
}

/* The image holds the driver's library half run, which only the very same kernel module takes. */
int host_check_driver(const struct snapshot_info *info) {
    int version;
    if (driver_open() < 0 || DRIVER_CALL(cuDriverGetVersion, &version) < 0)
        return fail(OUTCOME_REFUSED, "%s", failure_text());
    char release[sizeof info->driver_release];
    driver_release(release);
    /* Where a release is unknown, the comparison of the library's file decides. */
    bool differs = *release && *info->driver_release && strcmp(release, info->driver_release);
    if (!differs && (unsigned)version == info->driver_version)
        return 0;
    return fail(OUTCOME_REFUSED,
                "it was dumped under driver %s (CUDA %s), and needs that very one; this host has "
                "driver %s (CUDA %s)",
                or_unknown(info->driver_release), cuda_version_text(info->driver_version).text,
                or_unknown(release), cuda_version_text((unsigned)version).text);
}

int host_check(const struct snapshot_info *info, const json_t *metadata) {
    TRY(host_check_driver(info));
    return cpu_check(json_object_get(json_object_get(metadata, "host"), "cpu"));
}
