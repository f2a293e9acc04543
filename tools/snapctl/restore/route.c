#include "tools/snapctl/restore/route.h"

#include "common/control/settings.h"
#include "common/gpu/chunks.h"
#include "tools/snapctl/host/cufile.h"
#include "tools/snapctl/print/output.h"
#include "tools/snapctl/restore/gds.h"
#include "tools/snapctl/restore/race.h"

/* A load in which cuFile may take part. */
struct trip {
    struct route *route;
    struct workspace *workspace;
    struct progress *progress;
    struct chunk_list suited, others; /* to cuFile */
    struct gds *gds;
    struct race race;
    size_t tried_count; /* through cuFile */
    char trouble[FAILURE_TEXT_MAX];
};

int route_find_reading(const char *option, enum reading *ret_reading) {
    const char *text = option ? option : setting_get("GPUSNAP_IO");
    if (parse_reading(text ? text : "auto", ret_reading) < 0)
        return fail(OUTCOME_USAGE, "GPUSNAP_IO: %s", failure_text());
    return 0;
}

static enum choice choose(const struct route *route, size_t chunk_count) {
    bool has_module = cufile_has_module();
    return race_choose(route->reading, has_module, has_module && snapshot_is_cold(route->snapshot),
                       chunk_count);
}

uint64_t route_device_bytes(const struct route *route, uint64_t bytes) {
    return choose(route, bytes / CHUNK_SIZE) == CHOICE_ORDINARY ? 0 : GDS_DEVICE_BYTES;
}

static void trip_free(struct trip *trip) {
    gds_close(&trip->gds);
    chunk_list_free(&trip->suited);
    chunk_list_free(&trip->others);
}

static int sort_chunks(struct trip *trip, const struct chunk_list *chunks) {
    TRY(chunk_list_reserve(&trip->suited, chunks->count));
    TRY(chunk_list_reserve(&trip->others, chunks->count));
    for (size_t i = 0; i < chunks->count;) {
        struct chunk_run run = {.count = 1};
        bool is_stored = !hash_is_of_zeros(chunks->hashes[i]);
        if (is_stored)
            TRY(snapshot_find_run(trip->route->snapshot, chunks->hashes + i, chunks->count - i,
                                  &run));
        struct chunk_list *list = is_stored && gds_takes(&run) ? &trip->suited : &trip->others;
        for (size_t end = i + run.count; i < end; i++)
            chunk_list_add(list, chunks->addresses[i], chunks->hashes[i]);
    }
    return 0;
}

static int load_part(void *context, bool by_cufile, size_t first, size_t count, uint64_t *ret_ns) {
    struct trip *trip = context;
    struct chunk_list part = {trip->suited.addresses + first, trip->suited.hashes + first, count};
    trip->progress->total_bytes -= count * CHUNK_SIZE; /* which either way adds again */
    uint64_t start_ns = monotonic_ns();
    int result = by_cufile
                     ? gds_load(trip->gds, &part, trip->progress)
                     : pipeline_load(trip->workspace, &part, trip->route->snapshot, trip->progress);
    *ret_ns = result < 0 ? RACE_UNFINISHED : monotonic_ns() - start_ns;
    if (!by_cufile)
        return result;
    trip->tried_count += count;
    if (result < 0)
        COPY_TEXT(trip->trouble, failure_text());
    return progress_check(trip->progress);
}

static int open_gds(struct trip *trip) {
    return gds_open(trip->workspace, trip->route->snapshot, &trip->gds);
}

static void *enter_race(void *context) {
    struct trip *trip = context;
    trip->race.entry = open_gds(trip) == 0 ? ENTRY_READY : ENTRY_WITHDRAWN;
    return NULL;
}

static int load_suited(struct trip *trip, bool *ret_by_cufile) {
    size_t count = trip->suited.count;
    enum choice choice = choose(trip->route, count);
    trip->progress->total_bytes += count * CHUNK_SIZE;
    *ret_by_cufile = choice == CHOICE_CUFILE;
    if (choice == CHOICE_CUFILE)
        TRY(open_gds(trip));
    if (choice != CHOICE_RACE)
        return load_part(trip, *ret_by_cufile, 0, count, &(uint64_t){0});

    pthread_t opener;
    trip->race = (struct race){.count = count, .load = load_part, .context = trip};
    TRY(thread_start(&opener, enter_race, trip));
    int result = race_run(&trip->race, ret_by_cufile);
    pthread_join(opener, NULL);
    return result;
}

/* What cuFile left out or got wrong says nothing about the packs, so it is read again. */
static int mend(struct trip *trip, bool by_cufile) {
    struct route *route = trip->route;
    size_t wrong_count = 0;
    TRY(chunks_mend(trip->workspace, route->snapshot, &trip->suited, trip->progress, &wrong_count));

    size_t right_count = trip->tried_count - MIN(trip->tried_count, wrong_count);
    route->cufile_bytes += right_count * CHUNK_SIZE;
    if (by_cufile && right_count)
        route->took_cufile = true;
    if (by_cufile && wrong_count)
        print_warning("%s had to be read without cuFile: %s",
                      size_text(wrong_count * CHUNK_SIZE).text,
                      *trip->trouble ? trip->trouble : "it gave wrong bytes");
    return 0;
}

int route_load(struct route *route, struct workspace *workspace, const struct chunk_list *chunks,
               struct progress *progress) {
    CLEANUP(trip_free)
    struct trip trip = {.route = route, .workspace = workspace, .progress = progress};
    const struct chunk_list *ordinary = chunks;
    if (choose(route, chunks->count) != CHOICE_ORDINARY) {
        bool by_cufile;
        TRY(sort_chunks(&trip, chunks));
        TRY(load_suited(&trip, &by_cufile));
        TRY(mend(&trip, by_cufile));
        ordinary = &trip.others;
    }
    TRY(chunks_load(workspace, route->snapshot, NULL, ordinary, progress));
    return chunks_verify(workspace, route->snapshot, ordinary);
}

const char *route_taken(const struct route *route) {
    if (route->took_cufile)
        return "cufile";
    return snapshot_is_cold(route->snapshot) ? "direct" : "cached";
}
