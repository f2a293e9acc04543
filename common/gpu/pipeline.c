/* Each worker owns a stream and two slots: the bus fills or drains one while the CPU does the
 * other. Slots are 1 MiB, so that both stay in a core's cache; smaller ones lose more to the
 * driver's lock than they gain. The codec's kernels move the bytes, so floats cross the bus coded.
 * At this size they beat the copy engine even for raw ones. */
#include "common/gpu/pipeline.h"

#include "common/base/numa.h"
#include "common/base/util.h"

#define SLOT_CHUNKS ((size_t)16)
#define WORKERS_MAX 16
#define CHUNKS_PER_WORKER_MIN 256 /* a small snapshot should not leave many small packs */

/* Weights code to more. What codes to less is mostly one value, and LZ4 or zstd does far better. */
#define WEIGHTS_SIZE_MIN 40960

struct staging {
    unsigned char bytes[2 * WORKERS_MAX][SLOT_CHUNKS][CHUNK_SIZE];
    struct floats_job jobs[2 * WORKERS_MAX][SLOT_CHUNKS];
};

_Static_assert(sizeof(struct staging) <= STAGING_SIZE, "the slots fit");

struct transfer {
    struct workspace *workspace;
    const struct chunk_list *chunks;
    struct sink *sink;
    const struct source *source;
    struct progress *progress;
    atomic_size_t next_chunk;
    atomic_bool is_over;
};

struct slot {
    unsigned char (*bytes)[CHUNK_SIZE];
    struct floats_job *jobs;
    CUevent copied;
    size_t first, count;
};

struct worker {
    struct transfer *transfer;
    CUstream stream;
    struct slot slots[2];
};

int progress_check(const struct progress *progress) {
    bool is_cancelled = progress->cancelled && !progress->must_finish;
    return is_cancelled ? fail(OUTCOME_FAILED, "the transfer was cancelled") : 0;
}

/* Gives the slot the next chunks; none when the work is over. */
static void claim(struct transfer *transfer, struct slot *slot) {
    slot->first = atomic_fetch_add(&transfer->next_chunk, SLOT_CHUNKS);
    bool over = slot->first >= transfer->chunks->count || transfer->is_over ||
                progress_check(transfer->progress) < 0;
    slot->count = over ? 0 : MIN(SLOT_CHUNKS, transfer->chunks->count - slot->first);
}

static void set_job(const struct transfer *transfer, const struct slot *slot, size_t number,
                    const void *coded, uint32_t size) {
    slot->jobs[number] =
        (struct floats_job){transfer->chunks->addresses[slot->first + number],
                            workspace_address_of(transfer->workspace, coded), size};
}

static int start_coding(const struct worker *worker, const struct slot *slot, CUfunction kernel) {
    TRY(workspace_code(worker->transfer->workspace, kernel, slot->jobs, slot->count,
                       worker->stream));
    return DRIVER_CALL(cuEventRecord, slot->copied, worker->stream);
}

static int fetch_next(struct worker *worker, struct slot *slot) {
    struct transfer *transfer = worker->transfer;
    claim(transfer, slot);
    if (!slot->count)
        return 0;
    for (size_t i = 0; i < slot->count; i++)
        set_job(transfer, slot, i, slot->bytes[i], transfer->sink->floats_min);
    return start_coding(worker, slot, transfer->workspace->encode);
}

static int deliver(struct transfer *transfer, const struct slot *slot, void **state) {
    struct sink *sink = transfer->sink;
    struct packed chunks[SLOT_CHUNKS];
    for (size_t i = 0; i < slot->count; i++) {
        uint32_t size = (uint32_t)slot->jobs[i].size;
        chunks[i] =
            (struct packed){slot->bytes[i], size, size == CHUNK_SIZE ? CODEC_NONE : CODEC_FLOATS};
    }
    int result =
        sink->add(sink, state, transfer->chunks->hashes + slot->first, chunks, slot->count);
    transfer->progress->done_bytes += slot->count * CHUNK_SIZE;
    return result;
}

static int fill_sink(struct worker *worker, void **state) {
    TRY(fetch_next(worker, &worker->slots[0]));
    for (int turn = 0; worker->slots[turn].count; turn = !turn) {
        struct slot *slot = &worker->slots[turn];
        TRY(fetch_next(worker, &worker->slots[!turn]));
        TRY(DRIVER_CALL(cuEventSynchronize, slot->copied));
        int result = deliver(worker->transfer, slot, state);
        if (result)
            return MIN(result, 0);
    }
    return 0;
}

static int save_chunks(struct worker *worker) {
    struct sink *sink = worker->transfer->sink;
    void *state = NULL;
    int result = fill_sink(worker, &state);
    if (result == 0)
        return sink->finish(sink, state);
    KEEPING_FAILURE((void)sink->finish(sink, state));
    return result;
}

static int load_slot(const struct worker *worker, const struct slot *slot) {
    const struct transfer *transfer = worker->transfer;
    struct packed chunks[SLOT_CHUNKS];
    TRY(transfer->source->read(transfer->source->context, transfer->chunks->hashes + slot->first,
                               slot->count, slot->bytes, chunks));
    for (size_t i = 0; i < slot->count; i++)
        set_job(transfer, slot, i, chunks[i].bytes, chunks[i].size);
    return start_coding(worker, slot, transfer->workspace->decode);
}

static int load_chunks(struct worker *worker) {
    struct transfer *transfer = worker->transfer;
    for (int turn = 0;; turn = !turn) {
        struct slot *slot = &worker->slots[turn];
        claim(transfer, slot);
        if (!slot->count)
            return DRIVER_CALL(cuStreamSynchronize, worker->stream);
        TRY(DRIVER_CALL(cuEventSynchronize, slot->copied));
        TRY(load_slot(worker, slot));
        transfer->progress->done_bytes += slot->count * CHUNK_SIZE;
    }
}

static int work(struct worker *worker, size_t number) {
    const struct workspace *workspace = worker->transfer->workspace;
    struct staging *staging = (struct staging *)workspace->staging;
    TRY(DRIVER_CALL(cuCtxSetCurrent, workspace->context));
    /* A load goes ahead of the clearing of memory, and a save not ahead of the program. */
    TRY(DRIVER_CALL(cuStreamCreateWithPriority, &worker->stream, CU_STREAM_NON_BLOCKING,
                    worker->transfer->sink ? 0 : -1));
    for (size_t i = 0; i < 2; i++) {
        worker->slots[i].bytes = staging->bytes[2 * number + i];
        worker->slots[i].jobs = staging->jobs[2 * number + i];
        TRY(DRIVER_CALL(cuEventCreate, &worker->slots[i].copied, CU_EVENT_DISABLE_TIMING));
    }
    return worker->transfer->sink ? save_chunks(worker) : load_chunks(worker);
}

static int run_worker(void *transfer, unsigned number) {
    struct worker worker = {.transfer = transfer};
    CLEANUP(node_leave) struct node_visit visit = node_enter(worker.transfer->workspace->node);
    RELAXED_SCOPE(); /* the program may be running, and capturing */
    int result = work(&worker, number);
    if (result < 0)
        worker.transfer->is_over = true;

    driver_end_stream(worker.stream);
    for (size_t i = 0; i < 2; i++)
        if (worker.slots[i].copied)
            (void)driver.cuEventDestroy_v2(worker.slots[i].copied);
    return result;
}

static unsigned cpus_for(const struct workspace *workspace) {
    unsigned near = node_cpu_count(workspace->node);
    if (workspace->cpu_share <= 0)
        return near;
    return MIN(near, (unsigned)MAX(workspace->cpu_share * cpu_count() + 0.5, 1));
}

static int run_transfer(struct transfer *transfer) {
    size_t count = transfer->chunks->count;
    transfer->progress->total_bytes += count * CHUNK_SIZE;
    size_t workers = MIN(howmany(count, CHUNKS_PER_WORKER_MIN), WORKERS_MAX);
    /* Threads that wait for a disk take no CPU, and it needs many reads at once. */
    if (workers > 1 && (transfer->sink || !transfer->source->is_disk))
        workers = MIN(workers, cpus_for(transfer->workspace));
    TRY(run_parallel((unsigned)workers, run_worker, transfer));
    return progress_check(transfer->progress);
}

int pipeline_drain(struct workspace *workspace, const struct chunk_list *chunks, struct sink *sink,
                   struct progress *progress) {
    return run_transfer(&(struct transfer){
        .workspace = workspace, .chunks = chunks, .sink = sink, .progress = progress});
}

int pipeline_fill(struct workspace *workspace, const struct chunk_list *chunks,
                  const struct source *source, struct progress *progress) {
    return run_transfer(&(struct transfer){
        .workspace = workspace, .chunks = chunks, .source = source, .progress = progress});
}

static int add_to_pack(struct sink *sink, void **packs, const struct hash *hashes,
                       const struct packed *chunks, size_t count) {
    if (!*packs)
        TRY(pack_writer_new(sink->context, (struct pack_writer **)packs));
    return pack_writer_add(*packs, hashes, chunks, count);
}

static int finish_pack(struct sink *sink, void *packs) {
    (void)sink;
    return pack_writer_finish(packs);
}

int pipeline_save(struct workspace *workspace, const struct chunk_list *chunks,
                  struct store_writer *writer, struct progress *progress) {
    enum codec requested = store_writer_codec(writer);
    struct sink sink = {add_to_pack, finish_pack, writer, .floats_min = CHUNK_SIZE};
    if (requested == CODEC_AUTO || requested == CODEC_FLOATS)
        sink.floats_min = store_writer_compresses(writer) ? WEIGHTS_SIZE_MIN : 0;
    return pipeline_drain(workspace, chunks, &sink, progress);
}

static int read_stored(void *snapshot, const struct hash *hashes, size_t count, void *buffer,
                       struct packed *ret_chunks) {
    return snapshot_read_unchecked(snapshot, hashes, count, buffer, ret_chunks);
}

int pipeline_load(struct workspace *workspace, const struct chunk_list *chunks,
                  struct snapshot *snapshot, struct progress *progress) {
    bool is_disk = chunks->count > CHUNKS_PER_WORKER_MIN && snapshot_is_cold(snapshot);
    return pipeline_fill(workspace, chunks, &(struct source){read_stored, snapshot, is_disk},
                         progress);
}
