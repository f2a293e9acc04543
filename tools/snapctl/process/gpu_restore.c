#include "tools/snapctl/process/gpu_restore.h"

#include <errno.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/progress.h"
#include "tools/snapctl/client/reservation.h"
#include "tools/snapctl/gpu/admission.h"
#include "tools/snapctl/gpu/cufile.h"
#include "tools/snapctl/gpu/devices.h"
#include "tools/snapctl/gpu/memory_loader.h"
#include "tools/snapctl/snapshot/metadata.h"

#define TICK_MS 100

/* How far the loader's thread has come. */
enum stage {
    STAGE_STARTED,
    STAGE_ADMITTED, /* it has the regions, and there was room for the copy's contexts */
    STAGE_ROOMY,    /* its own context does not stand in their way, or no longer does */
    STAGE_LOADED,
    STAGE_ENDED,
};

struct loader {
    struct loader_options options;
    struct job job;
    struct gpu_memory cargoes[SHARES_MAX]; /* for each of the placement's shares */
    int *lifelines;
    int turn;
    struct placement placement;
    struct io_path io_path;
    struct progress progress;
    CUcontext contexts[CONTROL_GPUS_MAX]; /* by device */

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
        struct gpu_memory *gpu_memory = &loader->cargoes[i];
        TRY(gpu_memory_allocate(gpu_memory));
        TRY(reservation_add(&reservation, gpu_memory->device, gpu_memory->context_bytes));
    }
    return 0;
}

static int admit(struct loader *loader) {
    const struct loader_options *options = &loader->options;
    const struct snapshot_info *info = snapshot_info(options->snapshot);
    if (options->reading == READING_CUFILE)
        TRY(cufile_load());
    TRY(gpus_place(options->metadata, options->device, &loader->placement));
    if (*loader->placement.caveat)
        print_warning("%s", loader->placement.caveat);
    for (size_t i = 0; i < loader->placement.share_count; i++) {
        const struct share *share = &loader->placement.shares[i];
        const json_t *member =
            json_array_get(json_object_get(options->metadata, "members"), share->member);
        struct blob log;
        TRY(blob_from_json(json_object_get(member, "log"), &log));
        TRY(gpu_memory_read(&loader->cargoes[i], options->snapshot, &log, share));
    }
    int result = take_memory(loader);
    if (result == -OUTCOME_RETRY)
        return fail(OUTCOME_RETRY, "snapshot %s needs %s of GPU memory, and less is free", info->id,
                    size_text(info->needed_bytes).text);
    return result;
}

static int enter_device(struct loader *loader, CUdevice device) {
    CUcontext *context = &loader->contexts[device];
    if (!*context)
        TRY(DRIVER_CALL(cuDevicePrimaryCtxRetain, context, device));
    return DRIVER_CALL(cuCtxSetCurrent, *context);
}

/* Whether the contexts of all the members on this one's GPU can live beside ours. */
static int check_roomy(struct loader *loader, const struct gpu_memory *gpu_memory, bool *roomy) {
    size_t free_bytes, total;
    uint64_t needed = io_path_device_bytes(&loader->io_path);
    TRY(enter_device(loader, gpu_memory->device));
    TRY(DRIVER_CALL(cuMemGetInfo_v2, &free_bytes, &total));
    for (size_t i = 0; i < loader->placement.share_count; i++)
        needed +=
            loader->cargoes[i].device == gpu_memory->device ? loader->cargoes[i].context_bytes : 0;
    *roomy &= needed <= free_bytes &&
              !driver_supports(gpu_memory->device, CU_DEVICE_ATTRIBUTE_COMPUTE_MODE);
    return 0;
}

static int load_device(void *context, unsigned device) {
    struct loader *loader = context;
    for (struct gpu_memory *gpu_memory = loader->cargoes;
         gpu_memory < loader->cargoes + loader->placement.share_count; gpu_memory++) {
        if (!gpu_memory->region_count || gpu_memory->device != (CUdevice)device)
            continue;
        TRY(enter_device(loader, gpu_memory->device));
        TRY(gpu_memory_load(gpu_memory, &loader->io_path, &loader->progress));
    }
    return 0;
}

static int load(struct loader *loader) {
    TRY(admit(loader));
    reach(loader, STAGE_ADMITTED);
    bool roomy = true;
    for (size_t i = 0; i < loader->placement.share_count; i++)
        if (loader->cargoes[i].region_count)
            TRY(check_roomy(loader, &loader->cargoes[i], &roomy));
    if (roomy)
        reach(loader, STAGE_ROOMY);
    unsigned device_count = 0;
    for (unsigned device = 0; device < CONTROL_GPUS_MAX; device++)
        device_count = loader->contexts[device] ? device + 1 : device_count;
    TRY(run_parallel(device_count, load_device, loader));
    if (roomy)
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
    for (CUdevice device = 0; device < CONTROL_GPUS_MAX; device++)
        if (loader->contexts[device])
            (void)driver.cuDevicePrimaryCtxRelease_v2(device);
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

/* ADOPT waits in each lifeline from the start, so a copy learns what it is even if snapctl dies. */
static int make_lifelines(struct loader *loader, const json_t *members) {
    struct job *job = &loader->job;
    for (size_t i = 0; i < json_array_size(members); i++) {
        int ends[2];
        TRY(process_make_socket_pair(getpid(), ends));
        loader->lifelines[i] = ends[1];
        struct process process = {.pid = (pid_t)json_number(json_array_get(members, i), "pid")};
        TRY(job_add_connected(job, &process, ends[0]));
        TRY(write_values(&loader->options, &job->members[i].outgoing));
    }
    COPY_TEXT(job->request.snapshot, snapshot_info(loader->options.snapshot)->id);
    job_post(job, NULL, STEP_ADOPT, job->timeout_ms);
    return 0;
}

int loader_start(const struct loader_options *options, struct loader **ret_loader) {
    const json_t *members = json_object_get(options->metadata, "members");
    struct loader *loader = *ret_loader = allocate(1, sizeof *loader);
    loader->options = *options;
    loader->io_path = (struct io_path){.snapshot = options->snapshot, .reading = options->reading};
    loader->job = job_new(options->timeout_ms);
    loader->lifelines = allocate(json_array_size(members), sizeof *loader->lifelines);
    loader->turn = -1;
    pthread_mutex_init(&loader->lock, NULL);
    pthread_cond_init(&loader->changed, NULL);
    TRY(make_lifelines(loader, members));
    TRY(admission_wait(TURN_FILE, options->timeout_ms, &loader->turn));
    reach(loader, STAGE_STARTED);
    TRY(thread_start(&loader->thread, run, loader));
    loader->running = true;
    return 0;
}

int loader_admit(struct loader *loader) {
    return await_stage(loader, STAGE_ADMITTED);
}

int loader_take_lifeline(struct loader *loader, size_t member) {
    if (member >= loader->job.count)
        return -1;
    int fd = loader->lifelines[member];
    loader->lifelines[member] = -1;
    return fd;
}

static int send_memory(struct job *job, struct member *member, struct gpu_memory *gpu_memory) {
    for (;;) {
        TRY(gpu_memory_export(gpu_memory, &member->outgoing));
        if (!member->outgoing.count)
            return 0;
        TRY(job_step(job, member, STEP_MEMORY, job->timeout_ms));
    }
}

/* The copy maps its memory while that is still being filled, and touches it only afterwards. */
static int hand_over(struct loader *loader) {
    struct job *job = &loader->job;
    TRY(job_await(job, STEP_ADOPT));
    TRY(await_stage(loader, STAGE_ROOMY));
    job->request.moves = loader->placement.moves;
    TRY(job_step(job, NULL, STEP_REPLAY, job->timeout_ms));
    close_pointed(&loader->turn);
    for (size_t i = 0; i < loader->placement.share_count; i++)
        TRY(send_memory(job, &job->members[loader->placement.shares[i].member],
                        &loader->cargoes[i]));
    TRY(await_stage(loader, STAGE_LOADED));
    TRY(job_step(job, NULL, STEP_LOAD, job->timeout_ms));
    return job_step(job, NULL, STEP_RELEASE, job->timeout_ms);
}

int loader_hand_over(struct loader *loader) {
    int result = hand_over(loader);
    /* That status would say that there is no such snapshot. */
    return result == -OUTCOME_MISSING ? fail(OUTCOME_FAILED, "the copy's %s", failure_text())
                                      : result;
}

void loader_report(const struct loader *loader, json_t *phases) {
    const uint64_t *at = loader->reached_ns;
    uint64_t loaded_ns = at[STAGE_LOADED] ? at[STAGE_LOADED] : at[STAGE_ENDED];
    json_put(phases, "allocate", json_seconds(at[STAGE_ADMITTED] - at[STAGE_STARTED]));
    json_put(phases, "transfer", json_seconds(loaded_ns - at[STAGE_ADMITTED]));
    job_add_phases(&loader->job, phases);
}

const char *loader_io_path(const struct loader *loader, uint64_t *ret_cufile_bytes) {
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
        gpu_memory_free(&closed->cargoes[i]);
    for (size_t i = 0; i < closed->job.count; i++)
        close_pointed(&closed->lifelines[i]);
    job_free(&closed->job);
    close_pointed(&closed->turn);
    free(closed->lifelines);
    free(closed);
}
