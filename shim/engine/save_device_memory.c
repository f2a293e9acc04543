#include "shim/engine/save_device_memory.h"

#include <inttypes.h>

#include "common/base/util.h"
#include "shim/engine/process_state.h"
#include "shim/objects/memory/vmm.h"

static int compare_records(const void *a, const void *b) {
    return records_compare_ranges(*(struct record *const *)a, *(struct record *const *)b);
}

/* In an array that the caller frees, and that ends with NULL. */
static struct record **records_by_address(const struct log *log, unsigned types) {
    struct record **records = calloc(log->count + 1, sizeof(struct record *));
    size_t count = 0;
    for (size_t i = 0; records && i < log->count; i++)
        if (types >> log->records[i].type & 1)
            records[count++] = &log->records[i];
    if (records)
        qsort(records, count, sizeof(struct record *), compare_records);
    return records;
}

int regions_count_changes(const struct log *log, const struct chunk_list *chunks,
                          const struct chunk_list *previous, uint64_t *ret_bytes) {
    AUTO_FREE struct record **allocations = records_by_address(log, CONTENT_TYPES);
    if (!allocations)
        return fail_memory();
    struct chunk_cursor now = {.list = chunks}, before = {.list = previous};
    *ret_bytes = 0;
    for (size_t i = 0; allocations[i]; i++) {
        uint64_t start = allocations[i]->handle, end = start + allocations[i]->memory.size;
        for (uint64_t at = start - start % CHUNK_SIZE, next, old_next; at < end; at = next) {
            const struct hash *new = chunk_cursor_find(&now, at, &next);
            const struct hash *old = chunk_cursor_find(&before, at, &old_next);
            next = MIN(next, old_next);
            if (!new || !old || !hash_equal(*new, *old))
                *ret_bytes += MIN(end, next) - MAX(start, at);
        }
    }
    return 0;
}

static int name_region(struct store_writer *writer, struct chunk_cursor *cursor,
                       struct record *region) {
    size_t count = chunk_count(region->content.size);
    AUTO_FREE struct hash *hashes = malloc((count + 1) * sizeof *hashes);
    if (!hashes)
        return fail_memory();
    uint64_t at = region->handle, end;
    for (size_t i = 0; i < count;) {
        struct hash hash = *chunk_cursor_find(cursor, at, &end);
        for (; at < end && i < count; at += CHUNK_SIZE)
            hashes[i++] = hash;
    }
    return store_writer_add_hashes(writer, hashes, count, &region->content);
}

int regions_name(struct store_writer *writer, const struct chunk_list *chunks,
                 const struct log *log) {
    AUTO_FREE struct record **regions = records_by_address(log, RECORD_BIT(REGION));
    if (!regions)
        return fail_memory();
    struct chunk_cursor cursor = {.list = chunks};
    for (size_t i = 0; regions[i]; i++)
        TRY(name_region(writer, &cursor, regions[i]));
    return 0;
}

/* The gate cannot stop a network card. Bytes that were stored under the wrong name would be found
 * only when it is too late. */
static int fail_as_changed(uint64_t address) {
    return fail(OUTCOME_RETRY,
                "device memory at 0x%" PRIx64 " changed while it was being saved: something "
                "other than the program's CUDA calls is writing to it",
                address);
}

static bool stages(const struct task *task) {
    return task->request.operation == OPERATION_SNAPSHOT && staging_copy_is_allowed(task);
}

static int save_part(struct workspace *workspace, struct chunk_list *chunks, void *context) {
    struct task *task = context;
    size_t staged = 0;
    if (stages(task)) {
        TRY(staging_copy_fill(workspace, chunks, NULL));
        const struct chunk_list *copies = &staging_copy[workspace->device];
        for (; staged < copies->count; staged++)
            if (!hash_equal(copies->hashes[staged], chunks->hashes[staged]))
                return fail_as_changed(chunks->addresses[staged]);
    }
    struct chunk_list rest = {chunks->addresses + staged, chunks->hashes + staged,
                              .count = chunks->count - staged};
    CLEANUP(chunk_list_free) struct chunk_list changed = {0};
    TRY(pipeline_save(workspace, &rest, task->writer, &task->progress));
    TRY(chunks_compare(workspace, &rest, &changed));
    return changed.count ? fail_as_changed(changed.addresses[0]) : 0;
}

int regions_find_held(struct task *task) {
    const struct chunk_list *previous = &process.previous;
    if (!previous->count)
        return 0;
    task->held = calloc(previous->count, sizeof *task->held);
    if (!task->held)
        return fail_memory();
    store_writer_holds(task->writer, previous->hashes, previous->count, task->held);
    return 0;
}

/* If one were missing after all, the store would refuse to publish the snapshot. */
int regions_declare_held(struct task *task) {
    const struct chunk_list *chunks = &task->saved;
    if (!task->held)
        return 0;
    AUTO_FREE bool *missing = calloc(chunks->count + 1, sizeof *missing);
    return missing ? store_writer_need(task->writer, chunks->hashes, chunks->count, missing)
                   : fail_memory();
}

static int list_chosen(const struct chunk_list *chunks, const bool *chosen,
                       struct chunk_list *ret_list) {
    size_t count = 0;
    for (size_t i = 0; i < chunks->count; i++)
        count += chosen[i];
    TRY(chunk_list_reserve(ret_list, count));
    chunk_list_select(chunks, chosen, ret_list);
    return 0;
}

/* Declares all chunks but those that are held, and lists the ones that the store lacks. */
static int list_missing(struct task *task, struct chunk_list *ret_missing) {
    const struct chunk_list *chunks = &task->saved, *previous = &process.previous;
    CLEANUP(chunk_list_free) struct chunk_list unheld = {0};
    AUTO_FREE bool *chosen = calloc(chunks->count + 1, sizeof *chosen);
    if (!chosen)
        return fail_memory();
    if (task->held) {
        struct chunk_cursor before = {.list = previous};
        for (size_t i = 0; i < chunks->count; i++)
            chosen[i] = !chunk_cursor_seek(&before, chunks->addresses[i]) ||
                        !task->held[before.chunk] ||
                        !hash_equal(chunks->hashes[i], previous->hashes[before.chunk]);
        TRY(list_chosen(chunks, chosen, &unheld));
        chunks = &unheld;
    }
    TRY(store_writer_need(task->writer, chunks->hashes, chunks->count, chosen));
    return list_chosen(chunks, chosen, ret_missing);
}

int regions_save(struct task *task) {
    CLEANUP(chunk_list_free) struct chunk_list missing = {0};
    TRY(list_missing(task, &missing));
    task_end_phase(task, "plan");

    TRY(workspaces_each(&missing, save_part, task));
    task_end_phase(task, stages(task) ? "stash" : "transfer");
    return 0;
}
