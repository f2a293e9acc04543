#include "shim/engine/ram_tier.h"

#include "common/base/host_limits.h"
#include "common/base/util.h"
#include "shim/core/settings.h"

static struct tier tiers[DEVICES_MAX];

uint64_t ram_tier_bytes(void) {
    uint64_t bytes = 0;
    for (size_t device = 0; device < DEVICES_MAX; device++)
        bytes += tiers[device].bytes;
    return bytes;
}

/* CRIU's image must not hold the tier. */
uint64_t ram_tier_limit(const struct task *task) {
    const struct request *request = &task->request;
    if (task_is_dump(task) || request->closes_driver)
        return 0;
    return request->saving.has_ram ? request->saving.ram_bytes : settings()->ram_bytes;
}

struct keeping {
    struct tier_space room;
    struct progress *progress;
    bool is_kept[DEVICES_MAX];
};

static int keep_part(struct workspace *workspace, struct chunk_list *chunks, void *context) {
    struct keeping *keeping = context;
    TRY(tier_keep(&tiers[workspace->device], workspace, chunks, &keeping->room, keeping->progress));
    keeping->is_kept[workspace->device] = true;
    return 0;
}

void ram_tier_keep(const struct chunk_list *chunks, uint64_t limit, struct progress *progress) {
    /* A quarter stays, for the program, and for the pages of the store that are yet to be written.
     */
    uint64_t spared = limit ? memory_available() / 4 : 0;
    struct keeping keeping = {{MIN(limit, ram_tier_bytes() + 3 * spared), spared},
                              .progress = progress};
    if (limit && workspaces_each(chunks, keep_part, &keeping) < 0)
        say(LEVEL_WARN, "the RAM tier is left out: %s", failure_text());
    for (CUdevice device = 0; device < DEVICES_MAX; device++)
        if (!keeping.is_kept[device])
            tier_free(&tiers[device]);
}

struct loading {
    struct snapshot *snapshot;
    struct progress *progress;
};

static int load_part(struct workspace *workspace, struct chunk_list *chunks, void *context) {
    const struct loading *loading = context;
    return chunks_load(workspace, loading->snapshot, &tiers[workspace->device], chunks,
                       loading->progress);
}

int ram_tier_load(struct snapshot *snapshot, const struct chunk_list *chunks,
                  struct progress *progress) {
    return workspaces_each(chunks, load_part, &(struct loading){snapshot, progress});
}

static int mend_part(struct workspace *workspace, struct chunk_list *chunks, void *context) {
    const struct loading *loading = context;
    struct tier *tier = &tiers[workspace->device];
    if (!tier->count)
        return chunks_verify(workspace, loading->snapshot, chunks);
    size_t count = 0;
    int result = chunks_mend(workspace, loading->snapshot, chunks, loading->progress, &count);
    if (count)
        tier_free(tier);
    if (count && result == 0)
        say(LEVEL_WARN, "the RAM tier was damaged, so %s came from the store",
            size_text(count * CHUNK_SIZE).text);
    return result;
}

int ram_tier_verify(struct snapshot *snapshot, const struct chunk_list *chunks,
                    struct progress *progress) {
    return workspaces_each(chunks, mend_part, &(struct loading){snapshot, progress});
}
