#include "shim/engine/tiers.h"

#include "common/base/host.h"
#include "common/base/util.h"
#include "shim/control/options.h"

static struct tier tiers[DEVICES_MAX];

uint64_t tiers_bytes(void) {
    uint64_t bytes = 0;
    for (size_t device = 0; device < DEVICES_MAX; device++)
        bytes += tiers[device].bytes;
    return bytes;
}

struct keeping {
    _Atomic uint64_t room;
    struct progress *progress;
    bool is_kept[DEVICES_MAX];
};

static int keep_part(struct workspace *workspace, struct chunk_list *chunks, void *context) {
    struct keeping *keeping = context;
    TRY(tier_keep(&tiers[workspace->device], workspace, chunks, &keeping->room, keeping->progress));
    keeping->is_kept[workspace->device] = true;
    return 0;
}

void tiers_keep(const struct chunk_list *chunks, uint64_t limit, struct progress *progress) {
    /* A quarter stays, for the program, and for the pages of the store that are yet to be written.
     */
    uint64_t affordable = limit ? tiers_bytes() + memory_available() / 4 * 3 : 0;
    struct keeping keeping = {MIN(limit, affordable), .progress = progress};
    if (limit && gpus_each(chunks, keep_part, &keeping) < 0)
        say(LEVEL_WARN, "the RAM tier is left out: %s", failure_text());
    for (CUdevice device = 0; device < DEVICES_MAX; device++)
        if (!keeping.is_kept[device])
            tier_free(&tiers[device]);
}

int tiers_load(struct snapshot *snapshot, const struct chunk_list *chunks,
               struct progress *progress) {
    return gpus_load(snapshot, tiers, chunks, progress);
}

int tiers_verify(struct snapshot *snapshot, const struct chunk_list *chunks,
                 struct progress *progress) {
    if (!tiers_bytes())
        return gpus_verify(snapshot, chunks);
    CLEANUP(chunk_list_free) struct chunk_list wrong = {0};
    TRY(gpus_compare(chunks, &wrong));
    if (wrong.count == 0)
        return 0;
    for (CUdevice device = 0; device < DEVICES_MAX; device++)
        tier_free(&tiers[device]);
    TRY(gpus_load(snapshot, NULL, &wrong, progress));
    TRY(gpus_verify(snapshot, &wrong));
    say(LEVEL_WARN, "the RAM tier was damaged, so %s came from the store",
        size_text(wrong.count * CHUNK_SIZE).text);
    return 0;
}
