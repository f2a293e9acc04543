#include "shim/engine/rollback.h"

#include <inttypes.h>

#include "common/base/util.h"
#include "shim/engine/globals.h"
#include "shim/engine/managed_and_arrays.h"
#include "shim/engine/preflight.h"
#include "shim/engine/workspaces.h"
#include "shim/objects/code/images.h"
#include "shim/objects/code/module.h"
#include "shim/objects/ipc/ipc.h"
#include "shim/objects/memory/allocation.h"
#include "shim/objects/memory/vmm.h"

#define ATTEMPTS 3

static int check_allocations(const struct log *log) {
    size_t count = 0;
    for (size_t i = 0; i < log->count; i++) {
        const struct record *record = &log->records[i];
        struct allocation_view live;
        if (record->type != RECORD_ALLOCATION)
            continue;
        if (!allocation_find(record->handle, &live) || live.start != record->handle ||
            live.size != record->memory.size)
            return fail(OUTCOME_REFUSED,
                        "the process no longer has the snapshot's allocation of %s at 0x%" PRIx64,
                        size_text(record->memory.size).text, record->handle);
        count++;
    }
    if (count != objects_count(RECORD_ALLOCATION))
        return fail(OUTCOME_REFUSED, "the process has %zu allocations, and the snapshot %zu",
                    objects_count(RECORD_ALLOCATION), count);
    return 0;
}

static bool is_same_vmm(const struct object *live, const struct log *log,
                        const struct record *saved) {
    return live->record.type == saved->type && live->record.handle == saved->handle &&
           live->record.memory.size == saved->memory.size &&
           live->source->record.handle == log->records[saved->source - 1].handle &&
           (saved->type != RECORD_MAPPING || live->record.mapping.offset == saved->mapping.offset);
}

static int compare_with_live(const void *saved, const void *live) {
    return records_compare_ranges(saved, *(struct object *const *)live);
}

static int check_vmm(const struct log *log) {
    AUTO_FREE struct object **live = NULL;
    size_t count = 0, saved = 0;
    bool same = true;
    TRY(objects_by_address(VMM_TYPES, &live, &count));
    for (const struct record *record = log->records; record < log->records + log->count; record++) {
        if (!(VMM_TYPES >> record->type & 1))
            continue;
        struct object **found = bsearch(record, live, count, sizeof *live, compare_with_live);
        same &= found && is_same_vmm(*found, log, record);
        saved++;
    }
    return same && saved == count
               ? 0
               : fail(OUTCOME_REFUSED,
                      "the process's own VMM handles and mappings are not the snapshot's");
}

/* The live module that a record stands for: the one with its image, and, among several such, its
 * handle. The snapshot may be of another process. */
static struct object *find_module(struct snapshot *snapshot, const struct log *log,
                                  const struct record *record) {
    const struct record *origin = record->source ? &log->records[record->source - 1] : record;
    struct object *found = NULL;
    size_t matches = 0;
    FOR_EACH_OF(object, origin->type) {
        if (!object->image || !image_is(object->image, snapshot, &origin->content))
            continue;
        found = object;
        matches = object->record.handle == origin->handle ? 1 : matches + 1;
        if (object->record.handle == origin->handle)
            break;
    }
    if (matches != 1)
        return NULL;
    if (origin == record)
        return found;
    struct object *module = object_find_typed((void *)record->handle, RECORD_LIBRARY_MODULE);
    if (!module || module->source != found)
        (void)library_module(found, &module);
    return module;
}

static int find_global(struct object *module, struct record *record, struct global_copy *ret_copy) {
    CUdeviceptr address = 0;
    size_t size = 0;
    if (!module ||
        driver.cuModuleGetGlobal_v2(&address, &size, module->real, record->name) != CUDA_SUCCESS ||
        size != record->global.size)
        return fail(OUTCOME_REFUSED,
                    "cannot tell which module of the process, if any, has the global %.200s",
                    record->name);
    *ret_copy = (struct global_copy){
        .record = record, .context = object_context(module), .address = address};
    return 0;
}

static int find_globals(struct snapshot *snapshot, const struct log *log, struct globals *globals) {
    globals->copies = calloc(log->count + 1, sizeof *globals->copies);
    if (!globals->copies)
        return fail_memory();
    struct object *module = NULL;
    uint64_t module_number = 0;
    for (size_t i = 0; i < log->count; i++) {
        struct record *record = &log->records[i];
        if (record->type != RECORD_GLOBAL)
            continue;
        struct global_copy *copy = &globals->copies[globals->count++];
        if (record->owner != module_number)
            module = find_module(snapshot, log, &log->records[record->owner - 1]);
        module_number = record->owner;
        TRY(find_global(module, record, copy));
        if (copy->address != record->global.address && snapshot_info(snapshot)->reasons[0])
            return fail(OUTCOME_REFUSED, "globals have moved since the snapshot, which has %s",
                        snapshot_info(snapshot)->reasons);
        AUTO_FREE void *checked = NULL;
        TRY(snapshot_load(snapshot, &record->content, &checked));
    }
    return 0;
}

/* The snapshot has no globals of a library that the program had yet to use. */
static int check_libraries(const struct log *log, unsigned capability) {
    AUTO_FREE bool *was_used = calloc(log->count + 1, sizeof *was_used);
    if (!was_used)
        return fail_memory();
    for (size_t i = 0; i < log->count; i++)
        if (log->records[i].type == RECORD_LIBRARY_MODULE)
            was_used[log->records[i].source] = true;
    for (size_t i = 0; i < log->count; i++) {
        const struct record *record = &log->records[i];
        struct object *live = object_find_typed((void *)record->handle, RECORD_LIBRARY);
        const struct image_symbols *symbols = NULL;
        if (record->type != RECORD_LIBRARY || was_used[i + 1] || !live || !live->used)
            continue;
        TRY(image_symbols(live->image, capability, &symbols));
        if (symbols->global_count)
            return fail(OUTCOME_REFUSED,
                        "the snapshot lacks the global %.200s, whose library was not yet in use",
                        symbols->globals[0].name);
    }
    return 0;
}

static int list_chunks(struct snapshot *snapshot, const struct log *log,
                       struct chunk_list *chunks) {
    AUTO_FREE const struct record **regions = calloc(log->count + 1, sizeof *regions);
    size_t count = 0;
    for (size_t i = 0; regions && i < log->count; i++)
        if (log->records[i].type == RECORD_REGION)
            regions[count++] = &log->records[i];
    return regions ? chunks_list(snapshot, regions, count, 0, false, chunks) : fail_memory();
}

struct dry_run {
    struct snapshot *snapshot;
    const struct chunk_list *chunks;
};

static int read_chunk(void *argument, size_t index) {
    const struct dry_run *run = argument;
    unsigned char bytes[CHUNK_SIZE];
    struct blob chunk = {CHUNK_SIZE, run->chunks->hashes[index]};
    return snapshot_read(run->snapshot, &chunk, 0, bytes, sizeof bytes);
}

static int load_part(struct workspace *workspace, struct chunk_list *chunks, void *context) {
    struct task *task = context;
    return chunks_load(workspace, task->snapshot, NULL, chunks, &task->progress);
}

static int overwrite(struct task *task, const struct chunk_list *chunks,
                     const struct globals *globals, const struct managed_and_arrays *blocks) {
    TRY(managed_and_arrays_load(task->snapshot, blocks));
    TRY(workspaces_each(chunks, load_part, task));
    TRY(globals_load(task->snapshot, globals));
    return workspaces_verify(task->snapshot, chunks);
}

int roll_back(struct task *task) {
    CLEANUP(log_free) struct log log = {0};
    CLEANUP(globals_free) struct globals globals = {0};
    CLEANUP(chunk_list_free) struct chunk_list chunks = {0}, different = {0};
    CLEANUP(managed_and_arrays_free) struct managed_and_arrays blocks = {0};
    struct preflight preflight;
    task->report.info = *snapshot_info(task->snapshot);
    TRY(preflight_run(&preflight));
    TRY(preflight_allows_snapshot(&preflight.reasons));
    if (ipc_has_imports() || exports_check(task->request.job) < 0)
        return fail(OUTCOME_REFUSED,
                    "cannot roll back a process while it shares GPU memory or events with another");
    if (task->report.info.partial)
        return fail(OUTCOME_REFUSED,
                    "snapshot %s lacks the memory that the driver kept, so it "
                    "serves only to resume",
                    task->report.info.id);
    TRY(log_read(task->snapshot, &log));
    TRY(check_allocations(&log));
    TRY(check_vmm(&log));
    TRY(managed_and_arrays_list(&blocks));
    TRY(managed_and_arrays_match(task->snapshot, &log, &blocks));
    TRY(check_libraries(&log, preflight.capability));
    TRY(workspaces_open());
    TRY(find_globals(task->snapshot, &log, &globals));
    TRY(globals_read(&globals));
    TRY(list_chunks(task->snapshot, &log, &chunks));
    TRY(workspaces_compare(&chunks, &different));
    TRY(run_each(different.count, worker_count(different.count), read_chunk,
                 &(struct dry_run){task->snapshot, &different}));
    task_end_phase(task, "verify");

    task->progress.must_finish = true;
    int result = -OUTCOME_FAILED;
    for (int attempt = 0; attempt < ATTEMPTS && result < 0; attempt++)
        result = overwrite(task, &different, &globals, &blocks);
    task_end_phase(task, "transfer");
    if (result == 0)
        return 0;
    process_lose();
    return fail(OUTCOME_FAILED, "%s; device memory is half rolled back, so the process is lost",
                failure_text());
}
