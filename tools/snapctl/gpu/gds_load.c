#include "tools/snapctl/gpu/gds_load.h"

#include <errno.h>
#include <fcntl.h>

#include "common/base/numa.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/gpu/cufile.h"

/* A thread has one read under way, and takes no CPU while it waits. */
#define LANES 16
#define LANE_CHUNKS ((size_t)32)
#define LANE_SIZE (LANE_CHUNKS * CHUNK_SIZE)

struct lane {
    CUstream stream;
    CUdeviceptr buffer;
    bool is_registered;
};

struct opened_pack {
    int pack_fd, fd;
    struct cufile_file *file; /* NULL if cuFile refused it */
};

struct gds {
    const struct workspace *workspace;
    struct snapshot *snapshot;
    struct lane lanes[LANES];

    pthread_mutex_t lock; /* for the sources */
    struct opened_pack *sources;
    size_t source_count, source_capacity;
    char refusal[FAILURE_TEXT_MAX];
};

struct load {
    struct gds *gds;
    const struct chunk_list *chunks;
    struct progress *progress;
    atomic_size_t next_chunk;
};

bool gds_takes(const struct chunk_run *run) {
    return run->codec == CODEC_NONE || run->codec == CODEC_FLOATS;
}

int gds_open(const struct workspace *workspace, struct snapshot *snapshot, struct gds **ret_gds) {
    struct gds *gds = *ret_gds = allocate(1, sizeof *gds);
    gds->workspace = workspace;
    gds->snapshot = snapshot;
    pthread_mutex_init(&gds->lock, NULL);
    TRY(DRIVER_CALL(cuCtxSetCurrent, workspace->context));
    TRY(cufile_open());
    for (struct lane *lane = gds->lanes; lane < gds->lanes + LANES; lane++) {
        TRY(DRIVER_CALL(cuStreamCreate, &lane->stream, CU_STREAM_NON_BLOCKING));
        TRY(DRIVER_CALL(cuMemAlloc_v2, &lane->buffer, LANE_SIZE));
        lane->is_registered = cufile_add_buffer(lane->buffer, LANE_SIZE);
    }
    return 0;
}

void gds_close(struct gds **gds) {
    struct gds *closed = TAKE(*gds);
    if (!closed)
        return;
    for (struct lane *lane = closed->lanes; lane < closed->lanes + LANES; lane++) {
        driver_end_stream(lane->stream);
        if (lane->is_registered)
            cufile_remove_buffer(lane->buffer);
        if (lane->buffer)
            (void)driver.cuMemFree_v2(lane->buffer);
    }
    for (size_t i = 0; i < closed->source_count; i++) {
        if (closed->sources[i].file)
            cufile_remove_file(closed->sources[i].file);
        close_pointed(&closed->sources[i].fd);
    }
    free(closed->sources);
    free(closed);
}

/* cuFile goes direct only with O_DIRECT, which the pack's other readers must not get. */
static int open_source(struct opened_pack *source) {
    AUTO_FREE char *path = text_format("/proc/thread-self/fd/%d", source->pack_fd);
    source->fd = open(path, O_RDONLY | O_DIRECT | O_CLOEXEC);
    if (source->fd < 0 && errno == EINVAL)
        source->fd = open(path, O_RDONLY | O_CLOEXEC);
    if (source->fd < 0)
        return fail_errno(errno, "cannot open a pack for cuFile");
    return cufile_add_file(source->fd, &source->file);
}

static int find_file(struct gds *gds, int pack_fd, struct cufile_file **ret_file) {
    LOCK_SCOPE(&gds->lock);
    size_t i = gds->source_count;
    while (i > 0 && gds->sources[i - 1].pack_fd != pack_fd)
        i--;
    if (i == 0) {
        i = gds->source_count + 1;
        TRY(array_reserve(&gds->sources, &gds->source_capacity, i, sizeof *gds->sources));
        gds->sources[gds->source_count++] = (struct opened_pack){.pack_fd = pack_fd};
        if (open_source(&gds->sources[i - 1]) < 0)
            COPY_TEXT(gds->refusal, failure_text());
    }
    *ret_file = gds->sources[i - 1].file;
    return *ret_file ? 0 : fail(OUTCOME_FAILED, "%s", gds->refusal);
}

static int load_run(struct gds *gds, unsigned number, const struct chunk_run *run,
                    const uint64_t *addresses) {
    const struct workspace *workspace = gds->workspace;
    const struct lane *lane = &gds->lanes[number];
    struct floats_job *jobs = (struct floats_job *)workspace->staging + number * LANE_CHUNKS;
    size_t needed = 0;
    for (size_t i = 0; i < run->count; i++) {
        uint64_t start = run->locations[i].offset - run->offset;
        jobs[i] = (struct floats_job){addresses[i], lane->buffer + start,
                                      location_stored_size(&run->locations[i])};
        needed = start + jobs[i].size;
    }
    struct cufile_file *file;
    TRY(find_file(gds, run->fd, &file));
    TRY(cufile_read(file, lane->buffer, run->size, run->offset, needed));
    TRY(workspace_code(workspace, workspace->decode, jobs, run->count, lane->stream));
    return DRIVER_CALL(cuStreamSynchronize, lane->stream);
}

static int run_lane(void *context, unsigned number) {
    struct load *load = context;
    struct gds *gds = load->gds;
    const struct chunk_list *chunks = load->chunks;
    CLEANUP(node_leave) struct node_visit visit = node_enter(gds->workspace->node);
    TRY(DRIVER_CALL(cuCtxSetCurrent, gds->workspace->context));
    int result = 0;
    for (size_t at; (at = atomic_fetch_add(&load->next_chunk, LANE_CHUNKS)) < chunks->count;) {
        size_t end = MIN(at + LANE_CHUNKS, chunks->count);
        for (struct chunk_run run; at < end; at += run.count) {
            TRY(progress_check(load->progress));
            TRY(snapshot_find_run(gds->snapshot, chunks->hashes + at, end - at, &run));
            int loaded = load_run(gds, number, &run, chunks->addresses + at);
            result = MIN(result, loaded);
            load->progress->done_bytes += run.count * CHUNK_SIZE;
        }
    }
    return result;
}

int gds_load(struct gds *gds, const struct chunk_list *chunks, struct progress *progress) {
    progress->total_bytes += chunks->count * CHUNK_SIZE;
    return run_parallel((unsigned)MIN(howmany(chunks->count, LANE_CHUNKS), LANES), run_lane,
                        &(struct load){.gds = gds, .chunks = chunks, .progress = progress});
}
