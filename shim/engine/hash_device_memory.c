#include "shim/engine/hash_device_memory.h"

#include "common/base/util.h"
#include "shim/objects/memory/vmm.h"

static uint64_t end_of(const struct object *allocation) {
    return allocation->record.handle + allocation->record.memory.size;
}

/* Freed bytes would otherwise be stored, and a stale address among them would block a suspend. */
static int trim_on(struct workspace *workspace, CUdevice device) {
    AUTO_FREE struct object **allocations = NULL;
    CLEANUP(clearing_free) struct clearing gaps = {0};
    size_t count = 0;
    TRY(objects_by_address(CONTENT_TYPES, &allocations, &count));
    for (size_t i = 0; i < count; i++) {
        struct object *region = allocations[i]->source;
        if (region->record.memory.device != (uint64_t)device)
            continue;
        bool is_first = i == 0 || allocations[i - 1]->source != region;
        TRY(clearing_add(&gaps, is_first ? region->record.handle : end_of(allocations[i - 1]),
                         allocations[i]->record.handle));
        if (i + 1 < count && allocations[i + 1]->source == region)
            continue;
        uint64_t end = round_up(end_of(allocations[i]), CHUNK_SIZE);
        TRY(clearing_add(&gaps, end_of(allocations[i]), end));
        region->record.content.size = end - region->record.handle;
    }
    TRY(workspaces_enter(device));
    return workspace_copy(workspace, gaps.items, gaps.count);
}

int regions_trim(void) {
    for (size_t i = 0; i < workspaces.count; i++)
        TRY(trim_on(&workspaces.on[workspaces.devices[i]], workspaces.devices[i]));
    return 0;
}

struct hashing {
    struct object **regions;
    size_t region_count, chunk_count;
    struct part {
        const struct hashing *all;
        CUdevice device;
        size_t chunk_count;
        size_t region;   /* the next to list, */
        uint64_t offset; /* and how far into it */
        struct watch watch;
        struct chunk_list chunks;
        size_t merged_chunks, merged_runs;
    } parts[DEVICES_MAX];
};

static void hashing_free(struct hashing *hashing) {
    free(hashing->regions);
    for (size_t device = 0; device < DEVICES_MAX; device++)
        chunk_list_free(&hashing->parts[device].chunks);
}

static size_t list_chunks(void *context, uint64_t *ret_chunks, size_t most) {
    struct part *part = context;
    size_t count = 0;
    for (; part->region < part->all->region_count; part->region++, part->offset = 0) {
        const struct record *region = &part->all->regions[part->region]->record;
        if (region->memory.device != (uint64_t)part->device)
            continue;
        for (; part->offset < region->content.size; part->offset += CHUNK_SIZE) {
            if (count == most)
                return count;
            ret_chunks[count++] = region->handle + part->offset;
        }
    }
    return count;
}

static int take_hashes(void *context, const uint64_t *chunks, const struct hash *hashes,
                       size_t count) {
    struct chunk_list *list = &((struct part *)context)->chunks;
    memcpy(list->addresses + list->count, chunks, count * sizeof *chunks);
    memcpy(list->hashes + list->count, hashes, count * sizeof *hashes);
    list->count += count;
    return chunk_list_fold(list, list->count - count);
}

static int hash_part(void *context, unsigned index) {
    struct hashing *hashing = context;
    struct workspace *workspace = &workspaces.on[workspaces.devices[index]];
    struct part *part = &hashing->parts[workspace->device];
    TRY(chunk_list_reserve(&part->chunks, part->chunk_count));
    TRY(DRIVER_CALL(cuCtxSetCurrent, workspace->context));
    return workspace_hash_feed(workspace, (struct hash_feed){list_chunks, take_hashes, part},
                               &part->watch);
}

static int merge(struct hashing *hashing, struct chunk_list *ret_chunks) {
    TRY(chunk_list_reserve(ret_chunks, hashing->chunk_count));
    for (size_t i = 0; i < hashing->region_count; i++) {
        const struct record *region = &hashing->regions[i]->record;
        struct part *part = &hashing->parts[region->memory.device];
        const struct chunk_list *own = &part->chunks;
        uint64_t end = region->handle + region->memory.size;
        for (size_t *n = &part->merged_chunks; *n < own->count && own->addresses[*n] < end; ++*n)
            chunk_list_add(ret_chunks, own->addresses[*n], own->hashes[*n]);
        for (size_t *n = &part->merged_runs; *n < own->run_count && own->zero_runs[*n].start < end;
             ++*n)
            TRY(chunk_list_add_run(ret_chunks, own->zero_runs[*n]));
    }
    return 0;
}

int regions_hash(struct watch *watch, struct chunk_list *ret_chunks) {
    CLEANUP(hashing_free) struct hashing hashing = {0};
    TRY(objects_by_address(RECORD_BIT(REGION), &hashing.regions, &hashing.region_count));
    for (CUdevice device = 0; device < DEVICES_MAX; device++)
        hashing.parts[device] = (struct part){&hashing, device, .watch = *watch};
    for (size_t i = 0; i < hashing.region_count; i++) {
        const struct record *region = &hashing.regions[i]->record;
        hashing.parts[region->memory.device].chunk_count += chunk_count(region->content.size);
        hashing.chunk_count += chunk_count(region->content.size);
    }
    TRY(run_parallel((unsigned)workspaces.count, hash_part, &hashing));
    for (CUdevice device = 0; device < DEVICES_MAX; device++)
        watch->sighting = MAX(watch->sighting, hashing.parts[device].watch.sighting);
    if (workspaces.count != 1)
        return merge(&hashing, ret_chunks);
    struct chunk_list *only = &hashing.parts[workspaces.devices[0]].chunks;
    *ret_chunks = *only;
    *only = (struct chunk_list){0};
    return 0;
}
