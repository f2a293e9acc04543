#include "tools/snapctl/gpu/io_path.h"

#include "common/gpu/load.h"
#include "common/settings/parse_values.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/gpu/gds_load.h"

int io_path_find_reading(const char *option, enum reading *ret_reading) {
    const char *text = option ? option : setting_get("GPUSNAP_IO");
    if (parse_reading(text ? text : "auto", ret_reading) < 0)
        return fail(OUTCOME_USAGE, "GPUSNAP_IO: %s", failure_text());
    return 0;
}

static int sort_chunks(struct snapshot *snapshot, const struct chunk_list *chunks,
                       struct chunk_list *suited, struct chunk_list *others) {
    TRY(chunk_list_reserve(suited, chunks->count));
    TRY(chunk_list_reserve(others, chunks->count));
    for (size_t i = 0; i < chunks->run_count; i++)
        TRY(chunk_list_add_run(others, chunks->zero_runs[i]));
    for (size_t i = 0; i < chunks->count;) {
        struct chunk_run run = {.count = 1};
        bool is_stored = !hash_is_of_zeros(chunks->hashes[i]);
        if (is_stored)
            TRY(snapshot_find_run(snapshot, chunks->hashes + i, chunks->count - i, &run));
        struct chunk_list *list = is_stored && gds_takes(&run) ? suited : others;
        for (size_t end = i + run.count; i < end; i++)
            chunk_list_add(list, chunks->addresses[i], chunks->hashes[i]);
    }
    return 0;
}

/* What cuFile left out or got wrong says nothing about the packs, so it is read again. */
static int load_by_cufile(struct io_path *io_path, struct workspace *workspace, struct gds *gds,
                          const struct chunk_list *chunks, struct progress *progress) {
    char trouble[FAILURE_TEXT_MAX] = "it gave wrong bytes";
    if (gds_load(gds, chunks, progress) < 0)
        COPY_TEXT(trouble, failure_text());
    TRY(progress_check(progress));

    size_t wrong_count = 0;
    TRY(chunks_mend(workspace, io_path->snapshot, chunks, progress, &wrong_count));
    io_path->cufile_bytes += (chunks->count - MIN(chunks->count, wrong_count)) * CHUNK_SIZE;
    if (wrong_count)
        print_warning("%s had to be read without cuFile: %s",
                      size_text(wrong_count * CHUNK_SIZE).text, trouble);
    return 0;
}

int io_path_load(struct io_path *io_path, struct workspace *workspace,
                 const struct chunk_list *chunks, struct progress *progress) {
    CLEANUP(chunk_list_free) struct chunk_list suited = {0};
    CLEANUP(chunk_list_free) struct chunk_list others = {0};
    CLEANUP(gds_close) struct gds *gds = NULL;
    const struct chunk_list *ordinary = chunks;
    if (io_path->reading == READING_CUFILE) {
        TRY(sort_chunks(io_path->snapshot, chunks, &suited, &others));
        TRY(gds_open(workspace, io_path->snapshot, &gds));
        TRY(load_by_cufile(io_path, workspace, gds, &suited, progress));
        ordinary = &others;
    }
    TRY(chunks_load(workspace, io_path->snapshot, NULL, ordinary, progress));
    return chunks_verify(workspace, io_path->snapshot, ordinary);
}

const char *io_path_taken(const struct io_path *io_path) {
    if (io_path->cufile_bytes)
        return "cufile";
    return snapshot_is_cold(io_path->snapshot) ? "direct" : "cached";
}
