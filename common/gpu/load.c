#include "common/gpu/load.h"

#include <inttypes.h>

#include "common/base/util.h"
#include "common/gpu/mapped_load.h"

void clearing_free(struct clearing *jobs) {
    free(jobs->items);
}

int clearing_add(struct clearing *jobs, uint64_t start, uint64_t end) {
    if (start == end)
        return 0;
    TRY(array_reserve(&jobs->items, &jobs->capacity, jobs->count + 1, sizeof *jobs->items));
    jobs->items[jobs->count++] = (struct copy_job){.to = start, .size = end - start};
    return 0;
}

int chunks_list(struct snapshot *snapshot, const struct record *const *regions, size_t region_count,
                uint64_t window, bool folds, struct chunk_list *chunks) {
    size_t count = 0;
    for (size_t i = 0; i < region_count; i++)
        count += chunk_count(regions[i]->content.size);
    TRY(chunk_list_reserve(chunks, count));
    for (size_t i = 0, start = 0; i < region_count; start += regions[i++]->memory.size) {
        uint64_t address = window ? window + start : regions[i]->handle;
        size_t first = chunks->count;
        TRY(snapshot_hashes(snapshot, &regions[i]->content, chunks->hashes + first));
        for (uint64_t offset = 0; offset < regions[i]->content.size; offset += CHUNK_SIZE)
            chunks->addresses[chunks->count++] = address + offset;
        if (folds) /* region by region, since a memset may not span two */
            TRY(chunk_list_fold(chunks, first));
    }
    return 0;
}

static int load_stored(struct workspace *workspace, struct snapshot *snapshot,
                       const struct chunk_list *chunks, struct progress *progress) {
    CLEANUP(chunk_list_free) struct chunk_list rest = {0};
    if (cpu_count() > MAPPED_LOAD_CPUS_MAX)
        return pipeline_load(workspace, chunks, snapshot, progress);
    TRY(mapped_load(workspace, chunks, snapshot, progress, &rest));
    return pipeline_load(workspace, &rest, snapshot, progress);
}

/* Scattered zeros share one launch. A long run is worth a call of its own, and is cleared behind
 * the transfer. */
int chunks_load(struct workspace *workspace, struct snapshot *snapshot, const struct tier *tier,
                const struct chunk_list *chunks, struct progress *progress) {
    CLEANUP(chunk_list_free) struct chunk_list stored = {0};
    CLEANUP(clearing_free) struct clearing scattered = {0};
    TRY(chunk_list_reserve(&stored, chunks->count));
    for (size_t i = 0; i < chunks->count; i++) {
        uint64_t start = chunks->addresses[i];
        if (hash_is_of_zeros(chunks->hashes[i]))
            TRY(clearing_add(&scattered, start, start + CHUNK_SIZE));
        else
            chunk_list_add(&stored, start, chunks->hashes[i]);
    }
    TRY(workspace_copy(workspace, scattered.items, scattered.count));
    for (size_t i = 0; i < chunks->run_count; i++) {
        struct zero_run run = chunks->zero_runs[i];
        TRY(DRIVER_CALL(cuMemsetD8Async, run.start, 0, run.end - run.start, workspace->stream));
    }
    TRY(tier && tier->count ? tier_load(tier, workspace, &stored, snapshot, progress)
                            : load_stored(workspace, snapshot, &stored, progress));
    return chunks->run_count ? DRIVER_CALL(cuStreamSynchronize, workspace->stream) : 0;
}

int chunks_compare(struct workspace *workspace, const struct chunk_list *wanted,
                   struct chunk_list *ret_different) {
    if (wanted->count == 0)
        return 0;
    TRY(chunk_list_reserve(ret_different, wanted->count));
    struct hash *found = ret_different->hashes; /* overwritten only where it has been read */
    TRY(workspace_hash(workspace, wanted->addresses, wanted->count, NULL, found));
    for (size_t i = 0; i < wanted->count; i++)
        if (!hash_equal(found[i], wanted->hashes[i]))
            chunk_list_add(ret_different, wanted->addresses[i], wanted->hashes[i]);
    return 0;
}

int chunks_verify(struct workspace *workspace, struct snapshot *snapshot,
                  const struct chunk_list *chunks) {
    CLEANUP(chunk_list_free) struct chunk_list wrong = {0};
    TRY(chunks_compare(workspace, chunks, &wrong));
    if (wrong.count == 0)
        return 0;
    failure_set("it arrived changed");
    for (size_t i = wrong.count; snapshot && i-- > 0;)
        (void)snapshot_mark_corrupt(snapshot, wrong.hashes[i]);
    return fail(OUTCOME_DAMAGED, "%zu damaged chunk%s, the first for 0x%" PRIx64 ": %s",
                wrong.count, wrong.count == 1 ? "" : "s", wrong.addresses[0], failure_text());
}

int chunks_mend(struct workspace *workspace, struct snapshot *snapshot,
                const struct chunk_list *chunks, struct progress *progress,
                size_t *ret_wrong_count) {
    CLEANUP(chunk_list_free) struct chunk_list wrong = {0};
    TRY(chunks_compare(workspace, chunks, &wrong));
    *ret_wrong_count = wrong.count;
    TRY(pipeline_load(workspace, &wrong, snapshot, progress));
    return chunks_verify(workspace, snapshot, &wrong);
}
