#include "tools/snapctl/process/compatibility.h"

#include "tools/snapctl/base/caller.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/criu/probe.h"
#include "tools/snapctl/process/descriptor_limit.h"
#include "tools/snapctl/process/descriptors.h"
#include "tools/snapctl/process/host.h"
#include "tools/snapctl/process/listeners.h"
#include "tools/snapctl/process/mounts.h"
#include "tools/snapctl/snapshot/metadata.h"

/* `list` asks about many dumps. */
static int check_criu(const json_t *metadata) {
    static bool works;
    if (criu_is_agents())
        return 0;
    if (!works)
        TRY(criu_probe((char[32]){0}));
    works = true;
    return criu_check_restoring(json_is_true(json_object_get(metadata, "has_other_users")));
}

struct checking {
    const struct loader_options *options;
    struct files *files;
    struct causes *causes;
};

static int check_surroundings(void *context) {
    const struct checking *checking = context;
    const struct loader_options *options = checking->options;
    const json_t *metadata = options->metadata;
    struct causes *causes = checking->causes;
    causes_add(causes, descriptors_check(metadata, causes));
    causes_add(causes, descriptor_limit_check(metadata));
    causes_add(causes, mounts_check(metadata));
    listeners_check(metadata, options->ports, options->port_count, causes);
    return files_check(metadata, options->is_new_instance, checking->files, causes);
}

int compatibility_check_resources(const struct loader_options *options, struct files *files,
                                  struct loader **ret_loader) {
    const json_t *metadata = options->metadata;
    struct causes causes = {0};
    host_check(snapshot_info(options->snapshot), metadata, &causes);
    bool loads = ret_loader && causes.result == 0;
    int gpu = loads ? gpu_restore(options, ret_loader) : gpu_check(options, &(struct placement){0});
    causes_add(&causes, gpu);
    causes_add(&causes, check_criu(metadata));
    causes_add(&causes, as_caller(check_surroundings, &(struct checking){options, files, &causes}));
    if (causes.result < 0 && loads && gpu == 0 && loader_admit(*ret_loader) == -OUTCOME_REFUSED)
        causes_add(&causes, -OUTCOME_REFUSED);
    return causes_result(&causes);
}

int compatibility_check(struct snapshot *snapshot, const char *device, bool warns) {
    AUTO_JSON json_t *metadata = NULL;
    CLEANUP(files_free) struct files files = {0};
    TRY(metadata_load(snapshot, &metadata));
    struct loader_options options = {snapshot, metadata, device, .quiet = !warns};
    return compatibility_check_resources(&options, &files, NULL);
}

static int check_replay(const struct snapshot_info *info) {
    int version;
    AUTO_FREE char *reasons = text_one_line(info->reasons);
    if (*reasons)
        return fail(OUTCOME_REFUSED, "it cannot be replayed: %s", reasons);
    if (driver_open() < 0 || DRIVER_CALL(cuDriverGetVersion, &version) < 0)
        return fail(OUTCOME_REFUSED, "%s", failure_text());
    if ((unsigned)version < info->driver_version)
        return fail(
            OUTCOME_REFUSED,
            "it was saved with CUDA %s, and this host's driver has only %s; upgrade the driver",
            cuda_version_text(info->driver_version).text,
            cuda_version_text((unsigned)version).text);
    return 0;
}

int compatibility_check_description(const struct snapshot_info *info) {
    TRY(info->kind == SNAPSHOT_PROCESS ? host_check_driver(info) : check_replay(info));
    struct gpus here;
    if (gpus_read(&here) < 0)
        return fail(OUTCOME_REFUSED, "this host has no GPU that works: %s", failure_text());
    uint64_t bytes = 0; /* what it needs may be spread over several */
    for (const struct gpu *gpu = here.items; gpu < here.items + here.count; gpu++)
        if (strcmp(gpu->name, info->device_name) == 0 &&
            (!info->capability || gpu->capability == info->capability))
            bytes += gpu->bytes;
    if (!bytes)
        return fail(OUTCOME_REFUSED, "it was saved on %s, and this host has %s", info->device_name,
                    here.count ? here.items[0].name : "no GPU");
    if (info->needed_bytes > bytes)
        return fail(OUTCOME_REFUSED, "it needs %s of GPU memory, and this host has %s",
                    size_text(info->needed_bytes).text, size_text(bytes).text);
    return 0;
}

int compatibility_check_release(const struct snapshot_info *info, const char *release) {
    if (strcmp(info->driver_release, release) == 0)
        return 0;
    return fail(OUTCOME_REFUSED, "it needs driver %s, so under %s the program must be dumped again",
                *info->driver_release ? info->driver_release : "the one that it was dumped under",
                release);
}
