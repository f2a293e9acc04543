#include "tools/snapctl/process/gpu_state.h"

#include <errno.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tools/snapctl/base/caller.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/progress.h"
#include "tools/snapctl/client/operation.h"
#include "tools/snapctl/gpu/cufile.h"
#include "tools/snapctl/gpu/gds_load.h"
#include "tools/snapctl/gpu/memory_loader.h"
#include "tools/snapctl/gpu/restore_queue.h"
#include "tools/snapctl/snapshot/metadata.h"

#define TICK_MS 100

/* Its engine and its shares are stored too. placement_choose() reads the shares. */
struct gpu_record {
    pid_t pid; /* as it knew itself */
    struct blob log;
};

static json_t *record_to_json(const struct gpu_record *record, const struct report *report) {
    json_t *shares = json_array();
    for (const struct gpu_need *need = report->gpu_needs;
         need < report->gpu_needs + report->gpu_need_count; need++)
        json_add(shares, json_pack("{ss so so}", "gpu", uuid_text(need->gpu).text, "device",
                                   json_count(need->device), "needed_bytes",
                                   json_count(need->needed_bytes)));
    return json_pack("{si so so so}", "pid", record->pid, "engine", json_text(report->engine),
                     "log", blob_json(&record->log), "shares", shares);
}

static int record_from_json(const json_t *metadata, size_t member, struct gpu_record *record) {
    json_t *log;
    TRY(metadata_unpack(json_array_get(json_object_get(metadata, "members"), member),
                        "a GPU process", "{si so}", "pid", &record->pid, "log", &log));
    return blob_from_json(log, &record->log);
}

static int copy_contents(struct store_writer *writer, const struct stored *stored) {
    AUTO_FREE struct blob *blobs = allocate(stored->log.count + 1, sizeof *blobs);
    size_t count = 0;
    blobs[count++] = stored->info->log;
    for (size_t i = 0; i < stored->log.count; i++)
        if (stored->log.records[i].content.size)
            blobs[count++] = stored->log.records[i].content;
    return store_writer_copy(writer, stored->snapshot, blobs, count);
}

int gpu_dump_contents(const struct members *members, struct store_writer *writer) {
    for (size_t i = 0; i < members->job.count; i++) {
        const struct parking *parking = &members->parkings[i];
        TRY(copy_contents(writer, &parking->stored));
        store_writer_credit(writer, parking->staging.path ? 0 : parking->stored.info->stored_bytes);
    }
    return 0;
}

void gpu_dump(const struct members *members, struct snapshot_info *info, json_t *metadata) {
    const struct job *job = &members->job;
    *info = job->members->reply.report.info;
    info->kind = SNAPSHOT_PROCESS;
    info->for_dump = false;
    if (caller) /* whose program could name a log that we have neither checked nor copied */
        info->log = members->parkings->stored.info->log;
    info->device_bytes = info->changed_bytes = info->needed_bytes = 0;

    json_t *section = json_array();
    json_put(metadata, "members", section);
    for (size_t i = 0; i < job->count; i++) {
        const struct parking *parking = &members->parkings[i];
        const struct report *report = &job->members[i].reply.report;
        info->device_bytes += report->info.device_bytes;
        info->changed_bytes += report->info.changed_bytes;
        info->needed_bytes += report->info.needed_bytes;
        struct gpu_record record = {job->members[i].process.inner_pid, parking->stored.info->log};
        json_add(section, record_to_json(&record, report));
    }
}

int gpu_check(const struct loader_options *options, struct placement *ret_placement) {
    TRY(placement_choose(options->metadata, options->device, ret_placement));
    if (*ret_placement->caveat && !options->quiet)
        print_warning("%s", ret_placement->caveat);
    for (size_t i = 0; i < json_array_size(json_object_get(options->metadata, "members")); i++)
        TRY(record_from_json(options->metadata, i, &(struct gpu_record){0}));
    return 0;
}

/* How far the loader's thread has come. */
enum stage {
    STAGE_STARTED,
    STAGE_ADMITTED, /* it has allocated the memory, and the copy's contexts fit too */
    STAGE_FITS,     /* they also fit beside its own context, or it has released that */
    STAGE_LOADED,
    STAGE_ENDED,
};

struct loader {
    struct loader_options options;
    struct job job;
    struct gpu_memory memories[SHARES_MAX]; /* for each of the placement's shares */
    int *sockets;                           /* the copy's end of each member's control socket */
    int admission;
    struct placement placement;
    struct io_path io_path;
    struct progress progress;
    struct target {
        CUdevice device;
        CUcontext context;
        uint64_t region_bytes, context_bytes; /* of all the members there */
    } targets[CONTROL_GPUS_MAX]; /* the GPUs that have memory to load, each on its own thread */
    unsigned target_count;
    uint64_t region_bytes;
    atomic_uint fitting_count;

    pthread_t thread;
    bool running;
    pthread_mutex_t lock; /* for the rest */
    pthread_cond_t changed;
    enum stage stage;
    uint64_t reached_ns[STAGE_ENDED + 1];
    int result;
    char text[FAILURE_TEXT_MAX];
};

static void reach(struct loader *loader, enum stage stage) {
    LOCK_SCOPE(&loader->lock);
    loader->stage = MAX(loader->stage, stage);
    loader->reached_ns[stage] = monotonic_ns();
    pthread_cond_broadcast(&loader->changed);
}

static int await_stage(struct loader *loader, enum stage stage) {
    LOCK_SCOPE(&loader->lock);
    while (loader->stage < stage && loader->result == 0) {
        struct timespec until = realtime_after_ms(TICK_MS);
        (void)pthread_cond_timedwait(&loader->changed, &loader->lock, &until);
        progress_show("Loading", loader->progress.done_bytes, loader->progress.total_bytes);
    }
    progress_clear();
    return loader->result < 0 ? fail(-loader->result, "%s", loader->text) : 0;
}

static int take_memory(struct loader *loader) {
    AUTO_RESERVATION struct reservation reservation = {0};
    for (size_t i = 0; i < loader->placement.share_count; i++) {
        struct gpu_memory *memory = &loader->memories[i];
        TRY(gpus_check_allowed(memory->device));
        TRY(gpu_memory_allocate(memory));
        TRY(reservation_add(&reservation, memory->device, memory->context_bytes));
    }
    return 0;
}

static int admit(struct loader *loader) {
    const struct loader_options *options = &loader->options;
    const struct snapshot_info *info = snapshot_info(options->snapshot);
    if (options->reading == READING_CUFILE)
        TRY(cufile_load());
    TRY(gpu_check(options, &loader->placement));
    for (size_t i = 0; i < loader->placement.share_count; i++) {
        const struct share *share = &loader->placement.shares[i];
        struct gpu_record record;
        TRY(record_from_json(options->metadata, share->member, &record));
        TRY(gpu_memory_read(&loader->memories[i], options->snapshot, &record.log, share));
    }
    int result = take_memory(loader);
    if (result == -OUTCOME_RETRY)
        return fail(OUTCOME_RETRY,
                    "snapshot %s needs %s of GPU memory, and less is free; suspend or end another "
                    "program on that GPU, or choose another with --device",
                    info->id, size_text(info->needed_bytes).text);
    return result;
}

static void list_targets(struct loader *loader) {
    for (CUdevice device = 0; device < CONTROL_GPUS_MAX; device++) {
        struct target target = {.device = device};
        for (size_t i = 0; i < loader->placement.share_count; i++) {
            if (loader->memories[i].device == device) {
                target.region_bytes += loader->memories[i].region_bytes;
                target.context_bytes += loader->memories[i].context_bytes;
            }
        }
        if (target.region_bytes)
            loader->targets[loader->target_count++] = target;
        loader->region_bytes += target.region_bytes;
    }
}

/* Whether the contexts of all the members on this GPU can live beside ours. */
static int check_fits(struct loader *loader, const struct target *target) {
    size_t free_bytes, total;
    uint64_t needed = loader->options.reading == READING_CUFILE ? GDS_DEVICE_BYTES : 0;
    TRY(DRIVER_CALL(cuMemGetInfo_v2, &free_bytes, &total));
    if (needed + target->context_bytes <= free_bytes &&
        !driver_supports(target->device, CU_DEVICE_ATTRIBUTE_COMPUTE_MODE) &&
        ++loader->fitting_count == loader->target_count)
        reach(loader, STAGE_FITS);
    return 0;
}

static int load_target(void *context, unsigned index) {
    struct loader *loader = context;
    struct target *target = &loader->targets[index];
    CLEANUP(workspace_close) struct workspace workspace = {0};
    TRY(DRIVER_CALL(cuDevicePrimaryCtxRetain, &target->context, target->device));
    TRY(DRIVER_CALL(cuCtxSetCurrent, target->context));
    TRY(check_fits(loader, target));
    TRY(workspace_open(&workspace));
    workspace.cpu_share = (double)target->region_bytes / (double)loader->region_bytes;
    for (struct gpu_memory *memory = loader->memories;
         memory < loader->memories + loader->placement.share_count; memory++)
        if (memory->region_count && memory->device == target->device)
            TRY(gpu_memory_load(memory, &workspace, &loader->io_path, &loader->progress));
    return 0;
}

static int await_admission(struct loader *loader) {
    TRY(restore_queue_wait(caller ? caller->turn : ADMISSION_FILE, loader->options.timeout_ms,
                           &loader->admission));
    reach(loader, STAGE_STARTED);
    return 0;
}

static int load(struct loader *loader) {
    struct loader_options *options = &loader->options;
    if (options->make_room) { /* first, or it would hold up the restores that it waits for */
        TRY(options->make_room(options, options->context));
        TRY(await_admission(loader));
    }
    TRY(admit(loader));
    reach(loader, STAGE_ADMITTED);
    list_targets(loader);
    TRY(run_parallel(loader->target_count, load_target, loader));
    if (loader->fitting_count == loader->target_count)
        reach(loader, STAGE_LOADED);
    return 0;
}

static void *run(void *context) {
    struct loader *loader = context;
    int result = load(loader);
    if (result < 0) {
        LOCK_SCOPE(&loader->lock);
        loader->result = result;
        COPY_TEXT(loader->text, failure_text());
    }
    for (unsigned i = 0; i < loader->target_count; i++)
        if (loader->targets[i].context)
            (void)driver.cuDevicePrimaryCtxRelease_v2(loader->targets[i].device);
    cufile_close();
    reach(loader, STAGE_ENDED);
    return NULL;
}

static int write_values(const struct loader_options *options, struct fd_list *fd_list) {
    int fd = memfd_create("values", MFD_CLOEXEC), error = fd < 0 ? errno : 0;
    *fd_list = (struct fd_list){{fd}, 1};
    for (size_t i = 0, at = 0; i < options->value_count && !error; i++) {
        size_t size = strlen(options->values[i]) + 1;
        error = pwrite_all(fd, options->values[i], size, at);
        at += size;
    }
    return error ? fail_errno(error, "cannot keep the values of --set") : 0;
}

/* ADOPT waits in each socket from the start, so a copy learns what it is even if snapctl dies. */
static int make_sockets(struct loader *loader, size_t count) {
    struct job *job = &loader->job;
    for (size_t i = 0; i < count; i++) {
        struct gpu_record record;
        int ends[2];
        TRY(record_from_json(loader->options.metadata, i, &record));
        TRY(process_make_socket_pair(getpid(), ends));
        loader->sockets[i] = ends[1];
        TRY(job_add_connected(job, &(struct process){.pid = record.pid}, ends[0]));
        TRY(write_values(&loader->options, &job->members[i].outgoing));
    }
    COPY_TEXT(job->request.snapshot, snapshot_info(loader->options.snapshot)->id);
    COPY_TEXT(job->request.store, loader->options.store ?: "");
    job_post(job, NULL, STEP_ADOPT, job->timeout_ms);
    return 0;
}

int gpu_restore(const struct loader_options *options, struct loader **ret_loader) {
    size_t count = json_array_size(json_object_get(options->metadata, "members"));
    struct loader *loader = *ret_loader = allocate(1, sizeof *loader);
    loader->options = *options;
    loader->io_path = (struct io_path){.snapshot = options->snapshot, .reading = options->reading};
    loader->job = job_new(options->timeout_ms);
    loader->sockets = allocate(count, sizeof *loader->sockets);
    loader->admission = -1;
    pthread_mutex_init(&loader->lock, NULL);
    pthread_cond_init(&loader->changed, NULL);
    TRY(make_sockets(loader, count));
    if (!options->make_room)
        TRY(await_admission(loader));
    TRY(thread_start(&loader->thread, run, loader));
    loader->running = true;
    return 0;
}

int loader_admit(struct loader *loader) {
    return await_stage(loader, STAGE_ADMITTED);
}

int loader_take_control_socket(struct loader *loader, size_t member) {
    if (member >= loader->job.count)
        return -1;
    int fd = loader->sockets[member];
    loader->sockets[member] = -1;
    return fd;
}

/* In rounds, so that all the members map theirs at once. Each takes its GPUs in order. */
static int send_memory(struct loader *loader) {
    struct job *job = &loader->job;
    for (bool has_sent = true; has_sent;) {
        has_sent = false;
        for (size_t i = 0; i < loader->placement.share_count; i++) {
            struct member *member = &job->members[loader->placement.shares[i].member];
            if (member->working)
                continue;
            TRY(gpu_memory_export(&loader->memories[i], &member->outgoing));
            if (member->outgoing.count) {
                job_post(job, member, STEP_MEMORY, job->timeout_ms);
                has_sent = true;
            }
        }
        TRY(job_await(job, STEP_MEMORY));
    }
    return 0;
}

/* The copy maps its memory while that is still being filled, and touches it only afterwards. */
static int take_restore_step(void *context, enum step step, uint64_t timeout_ms) {
    struct loader *loader = context;
    struct job *job = &loader->job;
    (void)timeout_ms; /* loading may take longer, so each step has the whole timeout */

    if (step == STEP_ADOPT) /* it was sent before CRIU began */
        return job_await(job, step);
    if (step == STEP_MEMORY) {
        close_pointed(&loader->admission);
        return send_memory(loader);
    }
    if (step != STEP_RELEASE)
        TRY(await_stage(loader, step == STEP_REPLAY ? STAGE_FITS : STAGE_LOADED));
    job->request.moves = loader->placement.moves;
    return job_step(job, NULL, step, job->timeout_ms);
}

int loader_hand_over(struct loader *loader) {
    int result = operation_take_steps(&loader->job, OPERATION_RESTORE, take_restore_step, loader);
    /* That status would say that there is no such snapshot. */
    return result == -OUTCOME_MISSING ? fail(OUTCOME_FAILED, "the copy's %s", failure_text())
                                      : result;
}

const char *loader_report(const struct loader *loader, json_t *phases, uint64_t *ret_cufile_bytes) {
    const uint64_t *at = loader->reached_ns;
    uint64_t loaded_ns = at[STAGE_LOADED] ? at[STAGE_LOADED] : at[STAGE_ENDED];
    json_put(phases, "allocate", json_seconds(at[STAGE_ADMITTED] - at[STAGE_STARTED]));
    json_put(phases, "transfer", json_seconds(loaded_ns - at[STAGE_ADMITTED]));
    job_add_phases(&loader->job, phases);
    *ret_cufile_bytes = loader->io_path.cufile_bytes;
    return io_path_taken(&loader->io_path);
}

void loader_close(struct loader **loader) {
    struct loader *closed = TAKE(*loader);
    if (!closed)
        return;
    closed->progress.cancelled = true;
    if (closed->running)
        pthread_join(closed->thread, NULL);
    for (size_t i = 0; i < closed->placement.share_count; i++)
        gpu_memory_free(&closed->memories[i]);
    for (size_t i = 0; i < closed->job.count; i++)
        close_pointed(&closed->sockets[i]);
    job_free(&closed->job);
    close_pointed(&closed->admission);
    free(closed->sockets);
    free(closed);
}
