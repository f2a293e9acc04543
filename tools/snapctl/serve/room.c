#include "tools/snapctl/serve/room.h"

#include "common/pool/eviction.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/client/gpu_reservation.h"

/* One way to lay a copy out. */
struct layout {
    uint64_t bytes[CONTROL_GPUS_MAX]; /* by device */
    uint64_t gpus;                    /* as in a slot */
    struct device_list devices;
};

static void layout_add(struct layout *layout, CUdevice device, uint64_t bytes) {
    layout->bytes[device] += bytes;
    layout->gpus |= member_table_gpu_bits(device);
}

static int lay_out(const json_t *metadata, const char *device, struct layout *layout) {
    struct placement placement;
    TRY(placement_choose(metadata, device, &placement));
    for (size_t i = 0; i < placement.share_count; i++)
        layout_add(layout, placement.shares[i].device, placement.shares[i].needed_bytes);
    return 0;
}

static bool fits(const struct layout *layout, bool with_headroom) {
    AUTO_RESERVATION struct reservation reservation = {0};
    for (CUdevice device = 0; device < CONTROL_GPUS_MAX; device++) {
        size_t total = 0;
        if (layout->bytes[device] && with_headroom)
            (void)driver.cuDeviceTotalMem_v2(&total, device);
        if (reservation_add(&reservation, device, layout->bytes[device] + eviction_headroom(total)))
            return false;
    }
    return true;
}

static void claim(uint64_t gpus) {
    MEMBER_TABLE_SCOPE(own);
    own->gpus = gpus;
}

/* Of those that fit, the first that is away from its model's other copies, or else the first. */
static const struct layout *choose(const struct room_request *request, const struct layout *layouts,
                                   size_t count, bool with_headroom) {
    for (int is_beside = 0; is_beside < 2; is_beside++)
        for (const struct layout *it = layouts; it < layouts + count; it++)
            if (!!(it->gpus & request->sibling_gpus) == is_beside && fits(it, with_headroom))
                return it;
    return NULL;
}

static int check_time(const struct room_request *request) {
    if (monotonic_ns() < request->deadline_ns)
        return 0;
    return fail(OUTCOME_RETRY, "timed out: others have kept the GPU memory that it needs");
}

/* To see whether a copy fits, its memory is taken and freed, and whoever takes freed memory waits
 * until the driver has cleared it. With no one left to ask, the copy's own try tells as much. */
static bool needs_no_look(const struct room_request *request) {
    return !request->is_retry && !request->is_extra && eviction_is_alone();
}

static int await_room(const struct room_request *request, const struct layout *layouts,
                      size_t count, const struct layout **ret_chosen) {
    uint64_t gpus = 0;
    for (size_t i = 0; i < count; i++)
        gpus |= layouts[i].gpus;
    claim(gpus);
    const struct layout *chosen = NULL;
    for (bool may_come = true; !chosen && may_come;) {
        TRY(check_time(request));
        if (!eviction_has_turn())
            continue;
        chosen = needs_no_look(request) ? layouts : choose(request, layouts, count, true);
        may_come = chosen || evict_for_memory() != EVICTION_NONE;
    }
    chosen = chosen ?: choose(request, layouts, count, false);
    if (!chosen && request->is_extra)
        return fail(OUTCOME_RETRY, "there is no room for another copy");
    *ret_chosen = chosen ?: layouts;
    claim((*ret_chosen)->gpus);
    eviction_publish(MEMBER_ARRIVING, 0, 0);
    return 0;
}

/* The first is where a plain restore would go. The others take the allowed GPUs in groups, since
 * neighbours have the best links. */
static size_t list_layouts(const json_t *metadata, const char *device, struct layout *layouts) {
    struct gpus allowed;
    if (lay_out(metadata, device, layouts) < 0 || placement_list_allowed(device, &allowed) < 0)
        return 0;
    size_t count = 1, width = (size_t)MAX(__builtin_popcountll(layouts->gpus), 1);
    for (size_t first = 0; first + width <= allowed.count; first += width) {
        struct layout layout = {0};
        char *end = layout.devices.text;
        for (size_t i = 0; i < width; i++)
            end +=
                sprintf(end, "%s%s", i ? "," : "", uuid_text(allowed.items[first + i].uuid).text);
        if (lay_out(metadata, layout.devices.text, &layout) == 0 && layout.gpus != layouts->gpus)
            layouts[count++] = layout;
    }
    return count;
}

static int start_or_ask(void *request, unsigned part) {
    if (part == 0)
        return driver_start();
    (void)evict_for_memory(); /* which may tell of a departure long ago */
    while (evict_for_memory() == EVICTION_LATER)
        TRY(check_time(request));
    return 0;
}

/* Only the driver can tell what fits, and it takes as long to start as a copy takes to leave. So
 * one leaves meanwhile, if the GPU is surely too full. Any failure is met again afterwards. */
static void join_queue(const struct room_request *request, uint64_t device_bytes) {
    gpus_prepare();
    if (request->is_extra)
        eviction_spare_busy();
    if (eviction_has_turn() && device_bytes > request->free_at_most)
        (void)run_parallel(2, start_or_ask, (void *)request);
}

bool room_is_near(const struct room_request *request) {
    return !request->is_extra && eviction_has_turn() && !eviction_sees_busy();
}

int room_make_for_dump(const struct room_request *request, const struct loader_options *options,
                       struct device_list *ret_chosen) {
    AUTO_FREE struct layout *layouts = allocate(CONTROL_GPUS_MAX + 1, sizeof *layouts);
    const struct layout *chosen;
    join_queue(request, snapshot_info(options->snapshot)->device_bytes);
    size_t count = list_layouts(options->metadata, options->device, layouts);
    if (!count)
        return 0;
    TRY(await_room(request, layouts, count, &chosen));
    *ret_chosen = chosen->devices;
    return 0;
}

int room_make_for_job(const struct room_request *request, const struct job *job,
                      uint64_t context_bytes) {
    struct layout layout = {0};
    uint64_t stated = 0, device_bytes = 0, count = 0;
    for (const struct member *member = job->members; member < job_end(job); member++) {
        stated += member->reply.report.info.needed_bytes;
        device_bytes += member->reply.report.info.device_bytes;
        count += member->reply.report.gpu_need_count;
    }
    if (needs_no_look(request) && eviction_has_turn()) { /* nor the driver, then */
        eviction_publish(MEMBER_ARRIVING, 0, 0);
        return 0;
    }
    uint64_t excess = (stated - MIN(device_bytes + context_bytes, stated)) / MAX(count, 1);
    join_queue(request, device_bytes);
    for (const struct member *member = job->members; member < job_end(job); member++) {
        const struct report *report = &member->reply.report;
        for (size_t i = 0; i < report->gpu_need_count; i++) {
            CUdevice device;
            TRY(gpus_find(report->gpu_needs[i].gpu, &device));
            uint64_t bytes = report->gpu_needs[i].needed_bytes;
            layout_add(&layout, device, bytes - MIN(excess, bytes));
        }
    }
    return await_room(request, &layout, 1, &(const struct layout *){0});
}

int room_clear(const struct room_request *request, const char *device) {
    struct gpus allowed;
    struct layout layout = {0};
    gpus_prepare();
    TRY(placement_list_allowed(device, &allowed));
    for (size_t i = 0; i < allowed.count; i++)
        layout_add(&layout, allowed.items[i].device, 0);
    claim(layout.gpus);
    while (evict_for_memory() != EVICTION_NONE)
        TRY(check_time(request));
    return 0;
}
