#include "shim/engine/frozen_state.h"

#include "common/base/util.h"
#include "shim/objects/code/images.h"
#include "shim/objects/memory/vmm.h"

#define HOST_WORKERS_MAX 8
#define PINNED_BYTES_PER_WORKER (4 * MIB)

bool capture_logs(const struct object *object, bool partial) {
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
    const struct capture *capture;
    struct store_writer *writer;
    atomic_size_t next;
};

static int save_pinned_blocks(void *context, unsigned worker) {
    (void)worker;
    struct host_work *work = context;
    const struct log *log = &work->capture->log;
    for (size_t i; (i = work->next++) < log->count;)
        if (log->records[i].type == RECORD_PINNED)
            TRY(save_pinned(work->writer, &log->records[i]));
    return 0;
}

static int save_images(void *context, unsigned worker) {
    (void)worker;
    struct host_work *work = context;
    const struct capture *capture = work->capture;
    for (size_t i; (i = work->next++) < capture->log.count;)
        if (capture->images[i])
            TRY(image_store(capture->images[i], work->writer, &capture->log.records[i].content));
    return 0;
}

static int copy_record(struct capture *capture, struct object *object) {
    struct record *record = &capture->log.records[capture->log.count];
    capture->images[capture->log.count] = object->image ? image_retain(object->image) : NULL;
    object->number = ++capture->log.count;
    *record = object->record;
    record->owner = object->owner ? object->owner->number : 0;
    record->source = object->source ? object->source->number : 0;
    return record->name && !(record->name = strdup(record->name)) ? fail_memory() : 0;
}

int capture_objects(struct capture *capture, struct task *task, const struct outliers *outliers) {
    size_t room = outliers->count + 1;
    FOR_EACH_IN_LOG(object)
        room++;
    struct log *log = &capture->log;
    log->records = calloc(room, sizeof *log->records);
    capture->images = calloc(room, sizeof(struct image *));
    if (!log->records || !capture->images)
        return fail_memory();
    uint64_t pinned_bytes = 0;
    FOR_EACH_IN_LOG(object) {
        if (!capture_logs(object, task->report.info.partial))
            continue;
        TRY(copy_record(capture, object));
        pinned_bytes += object->record.type == RECORD_PINNED ? object->record.memory.size : 0;
    }
    for (size_t i = 0; i < outliers->count; i++)
        log->records[log->count++] = outliers->items[i].record;
    for (size_t i = 0; i < capture->globals.count; i++) {
        struct global_copy *copy = &capture->globals.copies[i];
        copy->record = &log->records[((struct object *)copy->record)->number - 1];
    }
    size_t workers = MIN(howmany(pinned_bytes, PINNED_BYTES_PER_WORKER), HOST_WORKERS_MAX);
    return run_parallel((unsigned)workers, save_pinned_blocks,
                        &(struct host_work){capture, task->writer, 0});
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

int capture_write(struct capture *capture, struct task *task) {
    struct snapshot_info *info = &task->report.info;
    TRY(stash_write(&capture->stash, task));
    task_end_phase(task, "transfer");
    TRY(regions_declare_held(task));
    TRY(regions_name(task->writer, &task->saved, &capture->log));
    TRY(regions_count_changes(&capture->log, &task->saved, &process.previous,
                              &info->changed_bytes));
    TRY(globals_save(task->writer, &capture->globals));
    TRY(run_parallel(MIN(cpu_count(), HOST_WORKERS_MAX), save_images,
                     &(struct host_work){capture, task->writer, 0}));
    TRY(save_log(task->writer, &capture->log, &info->log));
    task_end_phase(task, "log");
    return 0;
}

void capture_hand_back(const struct capture *capture, bool partial) {
    FOR_EACH_IN_LOG(object)
        if (capture_logs(object, partial))
            object->record.content = capture->log.records[object->number - 1].content;
}

void capture_free(struct capture *capture) {
    stash_free(&capture->stash);
    globals_free(&capture->globals);
    for (size_t i = 0; i < capture->log.count; i++)
        image_release(capture->images[i]);
    free(capture->images);
    log_free(&capture->log);
}
