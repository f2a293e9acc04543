#include "shim/engine/precopy.h"

#include "common/base/util.h"
#include "shim/core/gate.h"
#include "shim/engine/hash_device_memory.h"
#include "shim/engine/reread.h"
#include "shim/engine/save_device_memory.h"
#include "shim/engine/workspaces.h"
#include "shim/objects/graphs/deferred.h"

#define WATCH_NS (10 * NS_PER_MS)
#define STOP_NS (100 * NS_PER_MS)
#define FIRST_ROUND_CHUNKS (GIB / CHUNK_SIZE)
#define GROWTH 4
#define LEFT_CHUNKS_MAX (64 * MIB / CHUNK_SIZE) /* not worth a round */

struct round {
    size_t most;       /* chunks to take */
    size_t worthwhile; /* if more than this many are lacking, the last round gained too little */
    size_t lacking;
};

static bool is_busy(const struct task *task) {
    while (gate_launches() == task->launches && monotonic_ns() - task->begun_ns < WATCH_NS)
        sleep_ns(NS_PER_MS / 2);
    return gate_launches() != task->launches;
}

int precopy_stop_and_hash(struct task *task, struct chunk_list *ret_chunks) {
    TRY(task_stop(task, monotonic_ns() + STOP_NS));
    TRY(workspaces_open());
    TRY(regions_trim());
    return regions_hash(&(struct watch){0}, ret_chunks);
}

static int take_round(struct task *task, struct round *round) {
    CLEANUP(chunk_list_free) struct chunk_list chunks = {0};
    TRY(precopy_stop_and_hash(task, &chunks));
    AUTO_FREE bool *lacks = calloc(chunks.count + 1, sizeof *lacks);
    if (!lacks)
        return fail_memory();
    store_writer_lacks(task->writer, chunks.hashes, chunks.count, lacks);
    chunk_list_select(&chunks, lacks, &chunks);
    round->lacking = chunks.count;
    bool may_crowd_store = store_writer_space(task->writer) / 2 < chunks.count * CHUNK_SIZE;
    if (chunks.count <= LEFT_CHUNKS_MAX || chunks.count > round->worthwhile || may_crowd_store)
        return 0;
    chunks.count = MIN(chunks.count, round->most);
    return workspaces_each(&chunks, staging_copy_fill, NULL);
}

/* Returns how many chunks it stored. */
static int write_round(struct task *task) {
    int count = 0;
    for (struct chunk_list *part = staging_copy; part < staging_copy + DEVICES_MAX; part++) {
        if (!part->count)
            continue;
        AUTO_FREE bool *lacks = calloc(part->count, sizeof *lacks);
        TRY(lacks ? store_writer_need(task->writer, part->hashes, part->count, lacks)
                  : fail_memory());
        chunk_list_select(part, lacks, part);
        count += (int)part->count;
    }
    TRY(staging_copy_write(task));
    return count;
}

int precopy(struct task *task) {
    TRY(reread_ahead(task));
    if (task->cause != CAUSE_REQUEST || process.locked || !staging_copy_is_allowed(task) ||
        !is_busy(task))
        return 0;
    deferred_build_all(); /* the staging copy needs the lease */
    struct round round = {.most = FIRST_ROUND_CHUNKS, .worthwhile = SIZE_MAX};
    int written;
    do {
        /* Whatever is wrong, the real attempt will meet it too, and explain it. */
        bool is_taken = take_round(task, &round) == 0;
        task_release(task);
        written = is_taken ? write_round(task) : 0;
        KEEPING_FAILURE(staging_copy_free());
        task_end_phase(task, "ahead");
        TRY(written);
        round.most = MIN(round.most, (size_t)written) * GROWTH;
        round.worthwhile = round.lacking - (size_t)written / 4 * 3;
    } while ((size_t)written >= LEFT_CHUNKS_MAX &&
             round.lacking - (size_t)written > LEFT_CHUNKS_MAX);
    return 0;
}
