#include "common/gpu/load.h"

#include <inttypes.h>

#include "common/base/util.h"

#define LONG_RUN_CHUNKS (16 * MIB / CHUNK_SIZE)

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
                uint64_t window, struct chunk_list *chunks) {
    size_t count = 0;
    for (size_t i = 0; i < region_count; i++)
        count += chunk_count(regions[i]->content.size);
    TRY(chunk_list_reserve(chunks, count));
    for (size_t i = 0, start = 0; i < region_count; start += regions[i++]->memory.size) {
        uint64_t address = window ? window + start : regions[i]->handle;
        TRY(snapshot_hashes(snapshot, &regions[i]->content, chunks->hashes + chunks->count));
        for (uint64_t offset = 0; offset < regions[i]->content.size; offset += CHUNK_SIZE)
            chunks->addresses[chunks->count++] = address + offset;
    }
    return 0;
}

static size_t zeros_from(const struct chunk_list *chunks, size_t first) {
    size_t run = 0;
    while (first + run < chunks->count && hash_is_of_zeros(chunks->hashes[first + run]) &&
           chunks->addresses[first + run] == chunks->addresses[first] + run * CHUNK_SIZE)
        run++;
    return run;
}

static int add_each_chunk(struct clearing *jobs, uint64_t start, uint64_t size) {
    for (uint64_t at = start; at < start + size; at += CHUNK_SIZE)
        TRY(clearing_add(jobs, at, at + CHUNK_SIZE));
    return 0;
}

/* A run may span reservations, which a memset need not accept. The kernel takes any address. */
static int start_clearing(struct workspace *workspace, const struct clearing *runs) {
    CLEANUP(clearing_free) struct clearing refused = {0};
    for (size_t i = 0; i < runs->count; i++) {
        const struct copy_job *run = &runs->items[i];
        if (driver.cuMemsetD8Async(run->to, 0, run->size, workspace->stream) != CUDA_SUCCESS)
            TRY(add_each_chunk(&refused, run->to, run->size));
    }
    return workspace_copy(workspace, refused.items, refused.count);
}

/* Scattered zeros share one launch. A long run, such as a cache that was never used, is worth a
 * call of its own, and is cleared behind the transfer. */
int chunks_load(struct workspace *workspace, struct snapshot *snapshot, const struct tier *tier,
                const struct chunk_list *chunks, struct progress *progress) {
    CLEANUP(chunk_list_free) struct chunk_list stored = {0};
    CLEANUP(clearing_free) struct clearing scattered = {0}, runs = {0};
    TRY(chunk_list_reserve(&stored, chunks->count));
    for (size_t i = 0, zeros; i < chunks->count; i += MAX(zeros, 1)) {
        uint64_t start = chunks->addresses[i];
        zeros = zeros_from(chunks, i);
        if (zeros == 0)
            chunk_list_add(&stored, start, chunks->hashes[i]);
        else if (zeros >= LONG_RUN_CHUNKS)
            TRY(clearing_add(&runs, start, start + zeros * CHUNK_SIZE));
        else
            TRY(add_each_chunk(&scattered, start, zeros * CHUNK_SIZE));
    }
    TRY(workspace_copy(workspace, scattered.items, scattered.count));
    TRY(start_clearing(workspace, &runs));
    TRY(tier && tier->count ? tier_load(tier, workspace, &stored, snapshot, progress)
                            : pipeline_load(workspace, &stored, snapshot, progress));
    return runs.count ? DRIVER_CALL(cuStreamSynchronize, workspace->stream) : 0;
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

/* The long runs of zeros are left out: chunks_load() has set those itself, from no stored byte. */
static int compare_loaded(struct workspace *workspace, const struct chunk_list *chunks,
                          struct chunk_list *ret_different) {
    CLEANUP(chunk_list_free) struct chunk_list checked = {0};
    TRY(chunk_list_reserve(&checked, chunks->count));
    for (size_t i = 0, end; i < chunks->count; i = end) {
        size_t zeros = zeros_from(chunks, i);
        for (end = i + MAX(zeros, 1); zeros < LONG_RUN_CHUNKS && i < end; i++)
            chunk_list_add(&checked, chunks->addresses[i], chunks->hashes[i]);
    }
    return chunks_compare(workspace, &checked, ret_different);
}

int chunks_verify(struct workspace *workspace, struct snapshot *snapshot,
                  const struct chunk_list *chunks) {
    CLEANUP(chunk_list_free) struct chunk_list wrong = {0};
    TRY(compare_loaded(workspace, chunks, &wrong));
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
    TRY(compare_loaded(workspace, chunks, &wrong));
    *ret_wrong_count = wrong.count;
    TRY(pipeline_load(workspace, &wrong, snapshot, progress));
    return chunks_verify(workspace, snapshot, &wrong);
}
