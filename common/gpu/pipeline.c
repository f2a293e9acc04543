/* Each worker owns a stream and two slots: the bus fills or drains one while the CPU does the
 * other. Slots are 1 MiB, so that both stay in a core's cache; smaller ones lose more to the
 * driver's lock than they gain. */
#include "common/gpu/pipeline.h"

#include "common/base/util.h"

#define SLOT_CHUNKS ((size_t)16)
#define SLOT_SIZE (SLOT_CHUNKS * CHUNK_SIZE)
#define WORKERS_MAX (STAGING_SIZE / (2 * SLOT_SIZE))
#define CHUNKS_PER_WORKER_MIN 256 /* a small snapshot should not leave many small packs */

struct transfer {
    struct workspace *workspace;
    const struct chunk_list *chunks;
    struct store_writer *writer;
    struct snapshot *snapshot;
    struct progress *progress;
    atomic_size_t next_chunk;
    atomic_bool failed;
};

struct slot {
    unsigned char *bytes;
    CUevent copied;
    size_t first, count;
};

struct worker {
    struct transfer *transfer;
    CUstream stream;
    struct slot slots[2];
};

int chunk_list_reserve(struct chunk_list *list, size_t capacity) {
    *list = (struct chunk_list){
        .addresses = calloc(capacity + 1, sizeof *list->addresses),
        .hashes = calloc(capacity + 1, sizeof *list->hashes),
    };
    return list->addresses && list->hashes ? 0 : fail_memory();
}

void chunk_list_free(struct chunk_list *list) {
    free(list->addresses);
    free(list->hashes);
    *list = (struct chunk_list){0};
}

static bool is_cancelled(const struct transfer *transfer) {
    return transfer->progress->cancelled && !transfer->progress->must_finish;
}

/* Gives the slot the next chunks; none when the work is over. */
static void claim(struct transfer *transfer, struct slot *slot) {
    slot->first = atomic_fetch_add(&transfer->next_chunk, SLOT_CHUNKS);
    bool over =
        slot->first >= transfer->chunks->count || transfer->failed || is_cancelled(transfer);
    slot->count = over ? 0 : MIN(SLOT_CHUNKS, transfer->chunks->count - slot->first);
}

/* Queues one copy for each run of neighbouring chunks. */
static int start_copy(const struct worker *worker, const struct slot *slot) {
    const uint64_t *addresses = worker->transfer->chunks->addresses + slot->first;
    for (size_t i = 0, run; i < slot->count; i += run) {
        for (run = 1; i + run < slot->count; run++)
            if (addresses[i + run] != addresses[i] + run * CHUNK_SIZE)
                break;
        unsigned char *bytes = slot->bytes + i * CHUNK_SIZE;
        size_t size = run * CHUNK_SIZE;
        if (worker->transfer->writer)
            TRY(DRIVER_CALL(cuMemcpyDtoHAsync_v2, bytes, addresses[i], size, worker->stream));
        else
            TRY(DRIVER_CALL(cuMemcpyHtoDAsync_v2, addresses[i], bytes, size, worker->stream));
    }
    return DRIVER_CALL(cuEventRecord, slot->copied, worker->stream);
}

static int fetch_next(struct worker *worker, struct slot *slot) {
    claim(worker->transfer, slot);
    return slot->count ? start_copy(worker, slot) : 0;
}

static int fill_packs(struct worker *worker, struct pack_writer *packs) {
    struct transfer *transfer = worker->transfer;
    TRY(fetch_next(worker, &worker->slots[0]));
    for (int turn = 0; worker->slots[turn].count; turn = !turn) {
        struct slot *slot = &worker->slots[turn];
        TRY(fetch_next(worker, &worker->slots[!turn]));
        TRY(DRIVER_CALL(cuEventSynchronize, slot->copied));
        TRY(pack_writer_add(packs, transfer->chunks->hashes + slot->first, slot->count,
                            slot->bytes));
        transfer->progress->done_bytes += slot->count * CHUNK_SIZE;
    }
    return 0;
}

static int save_chunks(struct worker *worker) {
    struct pack_writer *packs = NULL;
    TRY(pack_writer_new(worker->transfer->writer, &packs));
    int result = fill_packs(worker, packs);
    if (result == 0)
        return pack_writer_finish(packs);
    KEEPING_FAILURE((void)pack_writer_finish(packs));
    return result;
}

static int load_chunks(struct worker *worker) {
    struct transfer *transfer = worker->transfer;
    for (int turn = 0;; turn = !turn) {
        struct slot *slot = &worker->slots[turn];
        claim(transfer, slot);
        if (!slot->count)
            return DRIVER_CALL(cuStreamSynchronize, worker->stream);
        TRY(DRIVER_CALL(cuEventSynchronize, slot->copied));
        TRY(snapshot_read_unchecked(transfer->snapshot, transfer->chunks->hashes + slot->first,
                                    slot->count, slot->bytes));
        TRY(start_copy(worker, slot));
        transfer->progress->done_bytes += slot->count * CHUNK_SIZE;
    }
}

static int work(struct worker *worker, unsigned number) {
    const struct workspace *workspace = worker->transfer->workspace;
    TRY(DRIVER_CALL(cuCtxSetCurrent, workspace->context));
    TRY(DRIVER_CALL(cuStreamCreate, &worker->stream, CU_STREAM_NON_BLOCKING));
    for (size_t i = 0; i < 2; i++) {
        worker->slots[i].bytes = workspace->staging + (2 * (size_t)number + i) * SLOT_SIZE;
        TRY(DRIVER_CALL(cuEventCreate, &worker->slots[i].copied, CU_EVENT_DISABLE_TIMING));
    }
    return worker->transfer->writer ? save_chunks(worker) : load_chunks(worker);
}

static int run_worker(void *transfer, unsigned number) {
    struct worker worker = {.transfer = transfer};
    int result = work(&worker, number);
    if (result < 0)
        worker.transfer->failed = true;

    if (worker.stream) {
        (void)driver.cuStreamSynchronize(worker.stream);
        (void)driver.cuStreamDestroy_v2(worker.stream);
    }
    for (size_t i = 0; i < 2; i++)
        if (worker.slots[i].copied)
            (void)driver.cuEventDestroy_v2(worker.slots[i].copied);
    return result;
}

static int run_transfer(struct transfer *transfer) {
    size_t count = transfer->chunks->count;
    transfer->progress->total_bytes += count * CHUNK_SIZE;
    size_t workers = MIN(howmany(count, CHUNKS_PER_WORKER_MIN), MIN(cpu_count(), WORKERS_MAX));
    TRY(run_parallel((unsigned)workers, run_worker, transfer));
    return is_cancelled(transfer) ? fail(OUTCOME_FAILED, "the transfer was cancelled") : 0;
}

int pipeline_save(struct workspace *workspace, const struct chunk_list *chunks,
                  struct store_writer *writer, struct progress *progress) {
    return run_transfer(&(struct transfer){
        .workspace = workspace, .chunks = chunks, .writer = writer, .progress = progress});
}

int pipeline_load(struct workspace *workspace, const struct chunk_list *chunks,
                  struct snapshot *snapshot, struct progress *progress) {
    return run_transfer(&(struct transfer){
        .workspace = workspace, .chunks = chunks, .snapshot = snapshot, .progress = progress});
}
