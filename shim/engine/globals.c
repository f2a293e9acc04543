#include "common/base/util.h"
#include "shim/engine/contents.h"

int globals_list(struct globals *ret_globals) {
    *ret_globals = (struct globals){
        .copies = calloc(objects_count(RECORD_GLOBAL) + 1, sizeof *ret_globals->copies)};
    if (!ret_globals->copies)
        return fail_memory();
    FOR_EACH_OBJECT(object)
        if (object->record.type == RECORD_GLOBAL)
            ret_globals->copies[ret_globals->count++] =
                (struct global_copy){.record = &object->record,
                                     .address = (uintptr_t)object->real,
                                     .kept = object->extra};
    return 0;
}

void globals_free(struct globals *globals) {
    free(globals->copies);
    free(globals->bytes);
}

/* A framework has thousands of tiny globals, so one kernel fetches them all. */
int globals_read(struct workspace *workspace, struct globals *globals) {
    size_t total = 0;
    for (size_t i = 0; i < globals->count; i++)
        total += globals->copies[i].record->global.size;
    AUTO_FREE struct copy_job *jobs = calloc(globals->count + 1, sizeof *jobs);
    globals->bytes = malloc(total + 1);
    if (!jobs || !globals->bytes)
        return fail_memory();

    unsigned char *next = globals->bytes;
    for (size_t i = 0; i < globals->count; i++) {
        struct global_copy *copy = &globals->copies[i];
        copy->bytes = next;
        jobs[i] = (struct copy_job){(uintptr_t)next, copy->address, copy->record->global.size};
        next += jobs[i].size;
    }
    return workspace_gather(workspace, jobs, globals->count);
}

int globals_save(struct store_writer *writer, const struct globals *globals) {
    for (size_t i = 0; i < globals->count; i++) {
        struct record *record = globals->copies[i].record;
        TRY(store_writer_add_bytes(writer, globals->copies[i].bytes, record->global.size,
                                   &record->content));
    }
    return 0;
}

static void relocate(const struct alias_table *moves, unsigned char *bytes, size_t size) {
    for (uint64_t word, at = 0; at + sizeof word <= size; at += sizeof word) {
        memcpy(&word, bytes + at, sizeof word);
        word = alias_table_resolve(moves, word);
        memcpy(bytes + at, &word, sizeof word);
    }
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
        relocate(moves, saved, size);
    if (memcmp(saved, copy->bytes, size) == 0)
        return 0;
    return DRIVER_CALL(cuMemcpyHtoD_v2, copy->address, saved, size);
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
    /* A copy from pageable memory may return before it lands. */
    return globals->count ? DRIVER_CALL(cuCtxSynchronize) : 0;
}
