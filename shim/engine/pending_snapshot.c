#include "shim/engine/pending_snapshot.h"

#include "common/base/util.h"
#include "shim/engine/reread.h"
#include "shim/engine/save_device_memory.h"
#include "shim/objects/code/images.h"
#include "shim/objects/memory/vmm.h"

#define IMAGE_WORKERS_MAX 8 /* each leaves a pack */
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
    const struct pending_snapshot *pending;
    struct store_writer *writer;
};

static int save_if_pinned(void *context, size_t index) {
    const struct host_work *work = context;
    struct record *record = &work->pending->log.records[index];
    return record->type == RECORD_PINNED ? save_pinned(work->writer, record) : 0;
}

static int save_image(void *context, size_t index) {
    const struct host_work *work = context;
    struct image *image = work->pending->images[index];
    struct blob *content = &work->pending->log.records[index].content;
    return image ? image_store(image, work->writer, content) : 0;
}

static int copy_record(struct pending_snapshot *pending, struct object *object) {
    struct record *record = &pending->log.records[pending->log.count];
    pending->images[pending->log.count] = object->image ? image_retain(object->image) : NULL;
    object->number = ++pending->log.count;
    *record = object->record;
    record->owner = object->owner ? object->owner->number : 0;
    record->source = object->source ? object->source->number : 0;
    return record->name && !(record->name = strdup(record->name)) ? fail_memory() : 0;
}

int freeze_objects(struct pending_snapshot *pending, struct task *task,
                   const struct managed_and_arrays *blocks) {
    size_t room = blocks->count + 1;
    FOR_EACH_IN_LOG(object)
        room++;
    struct log *log = &pending->log;
    log->records = calloc(room, sizeof *log->records);
    pending->images = calloc(room, sizeof(struct image *));
    if (!log->records || !pending->images)
        return fail_memory();
    uint64_t pinned_bytes = 0;
    FOR_EACH_IN_LOG(object) {
        if (!freeze_logs(object, task->report.info.partial))
            continue;
        TRY(copy_record(pending, object));
        pinned_bytes += object->record.type == RECORD_PINNED ? object->record.memory.size : 0;
    }
    for (size_t i = 0; i < blocks->count; i++)
        log->records[log->count++] = blocks->items[i].record;
    for (size_t i = 0; i < pending->globals.count; i++) {
        struct global_copy *copy = &pending->globals.copies[i];
        copy->record = &log->records[((struct object *)copy->record)->number - 1];
    }
    unsigned workers = worker_count(howmany(pinned_bytes, PINNED_BYTES_PER_WORKER));
    return run_each(log->count, workers, save_if_pinned,
                    &(struct host_work){pending, task->writer});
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

int pending_snapshot_write(struct pending_snapshot *pending, struct task *task) {
    struct snapshot_info *info = &task->report.info;
    TRY(staging_copy_write(task));
    task_end_phase(task, "transfer");
    TRY(regions_declare_held(task));
    TRY(regions_name(task->writer, &task->saved, &pending->log));
    TRY(regions_count_changes(&pending->log, &task->saved, &process.previous,
                              &info->changed_bytes));
    TRY(globals_save(task->writer, &pending->globals));
    TRY(run_each(pending->log.count, worker_count(IMAGE_WORKERS_MAX), save_image,
                 &(struct host_work){pending, task->writer}));
    TRY(save_log(task->writer, &pending->log, &info->log));
    TRY(reread_note_saved(pending, task));
    task_end_phase(task, "log");
    return 0;
}

void pending_snapshot_hand_back(const struct pending_snapshot *pending, bool partial) {
    FOR_EACH_IN_LOG(object)
        if (freeze_logs(object, partial))
            object->record.content = pending->log.records[object->number - 1].content;
}

void pending_snapshot_free(struct pending_snapshot *pending) {
    staging_copy_free();
    globals_free(&pending->globals);
    for (size_t i = 0; i < pending->log.count; i++)
        image_release(pending->images[i]);
    free(pending->images);
    log_free(&pending->log);
}
