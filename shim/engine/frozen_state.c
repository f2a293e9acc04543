#include "shim/engine/frozen_state.h"

#include "common/base/util.h"
#include "shim/engine/regions.h"
#include "shim/objects/code/images.h"
#include "shim/objects/memory/vmm.h"

#define HOST_WORKERS_MAX 8
#define PINNED_BYTES_PER_WORKER (4 * MIB)

bool freeze_logs(const struct object *object, bool partial) {
    const unsigned memory = RECORD_BIT(ARENA) | RECORD_BIT(REGION) | RECORD_BIT(ALLOCATION) |
                            VMM_TYPES | RECORD_BIT(RESERVATION) | RECORD_BIT(POOL);
    if (object->record.type == RECORD_CONTEXT)
        return context_is_active(object);
    return object_is_saved_as(object, partial ? memory : ~RECORD_BIT(FOREIGN));
}

#ifdef __SANITIZE_THREAD__
void AnnotateIgnoreReadsBegin(const char *file, int line);
void AnnotateIgnoreReadsEnd(const char *file, int line);
#else
#define AnnotateIgnoreReadsBegin(file, line)
#define AnnotateIgnoreReadsEnd(file, line)
#endif

/* The program's threads may be writing to it. The store hashes its own copy, so that is safe. */
static int save_pinned(struct store_writer *writer, struct record *block) {
    AnnotateIgnoreReadsBegin(__FILE__, __LINE__);
    int result =
        store_writer_add_bytes(writer, (void *)block->handle, block->memory.size, &block->content);
    AnnotateIgnoreReadsEnd(__FILE__, __LINE__);
    return result;
}

struct host_work {
    const struct frozen_state *frozen_state;
    struct store_writer *writer;
};

static int save_if_pinned(void *context, size_t index) {
    const struct host_work *work = context;
    struct record *record = &work->frozen_state->log.records[index];
    return record->type == RECORD_PINNED ? save_pinned(work->writer, record) : 0;
}

static int save_image(void *context, size_t index) {
    const struct host_work *work = context;
    struct image *image = work->frozen_state->images[index];
    struct blob *content = &work->frozen_state->log.records[index].content;
    return image ? image_store(image, work->writer, content) : 0;
}

static int copy_record(struct frozen_state *frozen_state, struct object *object) {
    struct record *record = &frozen_state->log.records[frozen_state->log.count];
    frozen_state->images[frozen_state->log.count] =
        object->image ? image_retain(object->image) : NULL;
    object->number = ++frozen_state->log.count;
    *record = object->record;
    record->owner = object->owner ? object->owner->number : 0;
    record->source = object->source ? object->source->number : 0;
    return record->name && !(record->name = strdup(record->name)) ? fail_memory() : 0;
}

int freeze_objects(struct frozen_state *frozen_state, struct task *task,
                   const struct driver_memory *driver_memory) {
    size_t room = driver_memory->count + 1;
    FOR_EACH_IN_LOG(object)
        room++;
    struct log *log = &frozen_state->log;
    log->records = calloc(room, sizeof *log->records);
    frozen_state->images = calloc(room, sizeof(struct image *));
    if (!log->records || !frozen_state->images)
        return fail_memory();
    uint64_t pinned_bytes = 0;
    FOR_EACH_IN_LOG(object) {
        if (!freeze_logs(object, task->report.info.partial))
            continue;
        TRY(copy_record(frozen_state, object));
        pinned_bytes += object->record.type == RECORD_PINNED ? object->record.memory.size : 0;
    }
    for (size_t i = 0; i < driver_memory->count; i++)
        log->records[log->count++] = driver_memory->items[i].record;
    for (size_t i = 0; i < frozen_state->globals.count; i++) {
        struct global_copy *copy = &frozen_state->globals.copies[i];
        copy->record = &log->records[((struct object *)copy->record)->number - 1];
    }
    size_t workers = MIN(howmany(pinned_bytes, PINNED_BYTES_PER_WORKER), HOST_WORKERS_MAX);
    return run_each(log->count, (unsigned)workers, save_if_pinned,
                    &(struct host_work){frozen_state, task->writer});
}

static int save_log(struct store_writer *writer, const struct log *log, struct blob *ret_blob) {
    struct log_writer bytes = {0};
    int result = 0;
    for (size_t i = 0; i < log->count && result == 0; i++)
        result = log_append(&bytes, &log->records[i]);
    if (result == 0)
        result = store_writer_add_bytes(writer, bytes.bytes, bytes.size, ret_blob);
    free(bytes.bytes);
    return result;
}

int frozen_state_write(struct frozen_state *frozen_state, struct task *task) {
    struct snapshot_info *info = &task->report.info;
    TRY(staging_copy_write(task));
    task_end_phase(task, "transfer");
    TRY(regions_declare_held(task));
    TRY(regions_name(task->writer, &task->saved, &frozen_state->log));
    TRY(regions_count_changes(&frozen_state->log, &task->saved, &process.previous,
                              &info->changed_bytes));
    TRY(globals_save(task->writer, &frozen_state->globals));
    TRY(run_each(frozen_state->log.count, MIN(cpu_count(), HOST_WORKERS_MAX), save_image,
                 &(struct host_work){frozen_state, task->writer}));
    TRY(save_log(task->writer, &frozen_state->log, &info->log));
    task_end_phase(task, "log");
    return 0;
}

void frozen_state_hand_back(const struct frozen_state *frozen_state, bool partial) {
    FOR_EACH_IN_LOG(object)
        if (freeze_logs(object, partial))
            object->record.content = frozen_state->log.records[object->number - 1].content;
}

void frozen_state_free(struct frozen_state *frozen_state) {
    staging_copy_free();
    globals_free(&frozen_state->globals);
    for (size_t i = 0; i < frozen_state->log.count; i++)
        image_release(frozen_state->images[i]);
    free(frozen_state->images);
    log_free(&frozen_state->log);
}
