#include "shim/engine/load_regions.h"

#include "common/base/util.h"
#include "common/pool/eviction.h"
#include "shim/core/settings.h"
#include "shim/engine/ram_tier.h"
#include "shim/engine/replay.h"
#include "shim/engine/workspaces.h"

uint64_t regions_torn_down_bytes(CUdevice device) {
    uint64_t bytes = 0;
    FOR_EACH_OF(object, RECORD_REGION)
        if (object_is_saved_as(object, RECORD_BIT(REGION)) && object->torn_down &&
            (device < 0 || object->record.memory.device == (uint64_t)device))
            bytes += object->record.memory.size;
    return bytes;
}

/* Asking first keeps a resume that cannot succeed from starving the card's other users. */
static int check_room(CUdevice device, bool with_headroom) {
    size_t free_bytes = 0, total = 0;
    TRY(workspaces_enter(device));
    TRY(DRIVER_CALL(cuMemGetInfo_v2, &free_bytes, &total));
    uint64_t headroom = with_headroom ? eviction_headroom(total) : 0;
    return regions_torn_down_bytes(device) + headroom <= free_bytes
               ? 0
               : fail(OUTCOME_RETRY, "only %s is free", size_text(free_bytes).text);
}

/* Has its pool work on making room, and returns whether the prospect has become that good. */
static bool await_room(struct task *task, enum eviction_result wanted) {
    uint64_t start_ns = monotonic_ns();
    enum eviction_result prospect = EVICTION_NONE;
    while (!task->progress.cancelled && !process_summary().is_exiting &&
           monotonic_ns() < task->deadline_ns && (prospect = evict_for_memory()) != EVICTION_NONE &&
           prospect < wanted)
        continue;
    task->eviction_wait_ns += monotonic_ns() - start_ns;
    if (prospect != EVICTION_NONE)
        task_end_phase(task, "room");
    return prospect >= wanted;
}

/* A resume that only just fits would run out while it loads its code, and start over, or leave the
 * next one no room for a context. Others may free memory without leaving, and looking is cheap. */
static int make_room(struct task *task, CUdevice device) {
    int result = check_room(device, true);
    while (result == -OUTCOME_RETRY && await_room(task, EVICTION_LATER))
        result = check_room(device, true);
    return result == -OUTCOME_RETRY ? check_room(device, false) : result;
}

bool region_load_await_departure(struct task *task) {
    eviction_publish(MEMBER_AWAY, 0, 0);
    bool has_come = await_room(task, EVICTION_NOW);
    if (has_come)
        say(LEVEL_INFO, "the resume starts over, now that there is more room: %s", failure_text());
    else
        eviction_leave_queue();
    return has_come;
}

int region_load_list(struct region_load *load) {
    size_t count = 0;
    const struct chunk_list *all = &load->chunks;
    TRY(objects_by_address(RECORD_BIT(REGION), &load->dense, &count));
    TRY(chunks_list(load->snapshot, (void *)load->dense, count, 0, true, &load->chunks));
    TRY(chunk_list_reserve(&load->in_dense, all->count));
    TRY(chunk_list_reserve(&load->in_sparse, all->count));
    for (size_t i = 0, next = 0, end = 0; i < count; i++) {
        const struct record *region = &load->dense[i]->record;
        while (end < all->count && all->addresses[end] < region->handle + region->memory.size)
            end++;
        bool is_dense = (end - next) * CHUNK_SIZE >= region->content.size / 2;
        if (is_dense)
            load->dense[load->dense_count++] = load->dense[i];
        for (; next < end; next++)
            chunk_list_add(is_dense ? &load->in_dense : &load->in_sparse, all->addresses[next],
                           all->hashes[next]);
    }
    return 0;
}

void region_load_free(struct region_load *load) {
    chunk_list_free(&load->chunks);
    chunk_list_free(&load->in_dense);
    chunk_list_free(&load->in_sparse);
    free(load->dense);
}

static int load_chunks(struct region_load *load, const struct chunk_list *chunks) {
    return ram_tier_load(load->snapshot, chunks, &load->task->progress);
}

int region_load_start(struct region_load *load) {
    for (size_t i = 0; i < workspaces.count; i++)
        TRY(make_room(load->task, workspaces.devices[i]));
    for (size_t i = 0; i < load->dense_count; i++)
        if (load->dense[i]->torn_down)
            TRY(replay_object(load->dense[i], NULL));
    eviction_publish(MEMBER_ARRIVING, 0, 0); /* so that a member that now runs out waits */
    task_end_phase(load->task, "map");
    return 0;
}

/* Clearing takes no staging memory, so it can share the workspaces. */
static int finish_part(void *argument, unsigned part) {
    struct region_load *load = argument;
    if (part == 1)
        return load_chunks(load, &load->in_dense);
    TRY(workspaces_enter_first());
    TRY(replay_types(RECORD_BIT(REGION), NULL));
    eviction_leave_queue();
    TRY(replay_mappings());
    return load_chunks(load, &(struct chunk_list){.zero_runs = load->chunks.zero_runs,
                                                  .run_count = load->chunks.run_count});
}

int region_load_finish(struct region_load *load) {
    snapshot_set_reading(load->snapshot, settings()->reading);
    TRY(run_parallel(2, finish_part, load));
    TRY(load_chunks(load, &load->in_sparse));
    task_end_phase(load->task, "transfer");
    return 0;
}
