#include "shim/engine/globals.h"

#include "common/base/util.h"
#include "shim/engine/replay.h"
#include "shim/engine/workspaces.h"
#include "shim/objects/code/global_aliases.h"

int globals_list(struct globals *ret_globals) {
    *ret_globals = (struct globals){
        .copies = calloc(objects_count(RECORD_GLOBAL) + 1, sizeof *ret_globals->copies)};
    if (!ret_globals->copies)
        return fail_memory();
    FOR_EACH_OF(object, RECORD_GLOBAL)
        ret_globals->copies[ret_globals->count++] =
            (struct global_copy){.record = &object->record,
                                 .context = object_context(object),
                                 .address = (uintptr_t)object->real,
                                 .kept = object->extra};
    return 0;
}

void globals_free(struct globals *globals) {
    free(globals->copies);
    free(globals->bytes);
}

/* A framework has thousands of tiny globals, so one kernel fetches them all. */
int globals_read(struct globals *globals) {
    size_t total = 0;
    for (size_t i = 0; i < globals->count; i++)
        total += globals->copies[i].record->global.size;
    AUTO_FREE struct copy_job *jobs = calloc(globals->count + 1, sizeof *jobs);
    globals->bytes = malloc(total + 1);
    if (!jobs || !globals->bytes)
        return fail_memory();

    unsigned char *next = globals->bytes;
    for (size_t i = 0; i < globals->count; i++) {
        globals->copies[i].bytes = next;
        next += globals->copies[i].record->global.size;
    }
    for (const CUdevice *device = workspaces.devices;
         device < workspaces.devices + workspaces.count; device++) {
        size_t count = 0;
        for (const struct global_copy *copy = globals->copies;
             copy < globals->copies + globals->count; copy++)
            if (copy->context->record.context.device == (uint64_t)*device)
                jobs[count++] = (struct copy_job){(uintptr_t)copy->bytes, copy->address,
                                                  copy->record->global.size};
        TRY(workspaces_enter(*device));
        TRY(workspace_gather(&workspaces.on[*device], jobs, count));
    }
    return 0;
}

int globals_save(struct store_writer *writer, const struct globals *globals) {
    for (size_t i = 0; i < globals->count; i++) {
        struct record *record = globals->copies[i].record;
        TRY(store_writer_add_bytes(writer, globals->copies[i].bytes, record->global.size,
                                   &record->content));
    }
    return 0;
}

/* Most globals still hold what the image put there, and need no write. */
static int load_one(struct snapshot *snapshot, const struct global_copy *copy,
                    const struct alias_table *moves) {
    const struct record *record = copy->record;
    size_t size = record->global.size;
    if (!record->global.holds_address && size <= CHUNK_SIZE &&
        hash_equal(hash_of(copy->bytes, size), record->content.root))
        return 0;
    AUTO_FREE void *loaded = NULL;
    if (snapshot)
        TRY(snapshot_load(snapshot, &record->content, &loaded));
    void *saved = snapshot ? loaded : copy->kept;
    if (record->global.holds_address)
        alias_table_relocate(moves, saved, size);
    if (memcmp(saved, copy->bytes, size) == 0)
        return 0;
    TRY(enter_context_of(copy->context));
    TRY(DRIVER_CALL(cuMemcpyHtoD_v2, copy->address, saved, size));
    return DRIVER_CALL(cuCtxSynchronize); /* a copy from pageable memory may return early */
}

int globals_load(struct snapshot *snapshot, const struct globals *globals) {
    AUTO_FREE struct alias_table *moves = alias_table_new(globals->count);
    if (!moves)
        return fail_memory();
    for (; moves->count < globals->count; moves->count++) {
        const struct global_copy *copy = &globals->copies[moves->count];
        moves->aliases[moves->count] =
            (struct alias){copy->record->global.address, copy->record->global.size, copy->address};
    }
    alias_table_finish(moves);
    for (size_t i = 0; i < globals->count; i++)
        TRY(load_one(snapshot, &globals->copies[i], moves));
    return 0;
}
