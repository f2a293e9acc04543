#include "tools/snapctl/process/descriptor_limit.h"

#include <inttypes.h>
#include <sys/resource.h>

#include "tools/snapctl/base/output.h"

#define SNAPCTLS_OWN 64
#define CRIUS_OWN 32 /* above the highest that is in use, and ending at a multiple of the next */
#define CRIUS_ALIGNMENT 128

/* snapctl opens the files that it passes to CRIU all at once. */
int descriptor_limit_dump(const struct tree *tree, json_t *metadata) {
    const json_t *files = json_object_get(metadata, "files");
    uint64_t needed = SNAPCTLS_OWN + json_array_size(json_object_get(metadata, "streams"));
    for (size_t i = 0; i < json_array_size(files); i++)
        needed += json_object_get(json_array_get(files, i), "key") != NULL;
    for (const struct file_ref *ref = tree->refs; ref < tree_end(tree); ref++)
        needed = MAX(needed, (uint64_t)MAX(ref->fd, 0));
    json_put(metadata, "descriptor_limit",
             json_count(round_up(needed + CRIUS_OWN, CRIUS_ALIGNMENT)));
    return descriptor_limit_check(metadata);
}

int descriptor_limit_check(const json_t *metadata) {
    struct rlimit limit;
    uint64_t needed = json_number(metadata, "descriptor_limit");
    if (getrlimit(RLIMIT_NOFILE, &limit) < 0 || needed <= limit.rlim_max)
        return 0;
    return fail(OUTCOME_REFUSED,
                "a restore needs %" PRIu64 " descriptors, and the limit on open files is %" PRIu64
                "; raise snapctl's with `ulimit -n`, or with LimitNOFILE in a service",
                needed, (uint64_t)limit.rlim_max);
}
