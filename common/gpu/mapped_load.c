#include "common/gpu/mapped_load.h"

#include <sys/mman.h>

#include "common/base/util.h"
#include "common/store/pack.h"

#define BYTES_MIN (32 * MIB) /* of a pack; a thread copies less in a few milliseconds */

_Static_assert(PACK_CHUNKS_MAX * sizeof(struct floats_job) <= STAGING_SIZE, "a pack's jobs fit");

struct piece {
    struct chunk_run run;
    size_t first; /* in the list */
};

/* The part of a pack that the GPU can read. */
struct window {
    unsigned char *pages;
    size_t size;
    CUdeviceptr on_device;
};

struct loading {
    struct workspace *workspace;
    const struct chunk_list *chunks;
    struct progress *progress;
    struct chunk_list *rest;
    struct piece *pieces;
    size_t count, capacity;
    struct window in_use;
};

static void leave_out(struct loading *loading, size_t first, size_t count) {
    for (size_t i = first; i < first + count; i++)
        chunk_list_add(loading->rest, loading->chunks->addresses[i], loading->chunks->hashes[i]);
}

static int compare_pieces(const void *a, const void *b) {
    const struct piece *left = a, *right = b;
    return left->run.fd != right->run.fd
               ? left->run.fd - right->run.fd
               : (left->first > right->first) - (left->first < right->first);
}

static int list_pieces(struct loading *loading, struct snapshot *snapshot) {
    const struct chunk_list *chunks = loading->chunks;
    for (size_t i = 0; i < chunks->count;) {
        struct piece piece = {.run = {.count = 1, .is_cold = true}, .first = i};
        if (!snapshot_is_supplied(snapshot, chunks->hashes[i]))
            TRY(snapshot_find_run(snapshot, chunks->hashes + i, chunks->count - i, &piece.run));
        i += piece.run.count;
        if (piece.run.is_cold || (piece.run.codec && piece.run.codec != CODEC_FLOATS)) {
            leave_out(loading, piece.first, piece.run.count);
            continue;
        }
        TRY(array_reserve(&loading->pieces, &loading->capacity, loading->count + 1, sizeof piece));
        loading->pieces[loading->count++] = piece;
    }
    if (loading->count)
        qsort(loading->pieces, loading->count, sizeof *loading->pieces, compare_pieces);
    return 0;
}

static void unmap(struct window *window) {
    if (window->pages)
        (void)munmap(window->pages, round_up(window->size, HUGE_PAGE));
    *window = (struct window){0};
}

/* Pages that the driver still takes for pinned stay mapped. */
static int close_window(const struct workspace *workspace, struct window *window) {
    if (!window->pages)
        return 0;
    int result = DRIVER_CALL(cuStreamSynchronize, workspace->side_stream);
    if (driver.cuMemHostUnregister(window->pages) != CUDA_SUCCESS)
        window->pages = NULL;
    unmap(window);
    return result;
}

/* Small pages take longer to register than to copy. No CPU touches the mapping, so a pack that has
 * been cut short raises no signal. Whatever fails here, the pipeline copes with it or explains it.
 */
static struct window open_window(const struct workspace *workspace, int fd, size_t size) {
    struct window window = {huge_map_file(fd, 0, round_up(size, HUGE_PAGE)), .size = size};
    if (!window.pages || !huge_page_backs(window.pages + size / 2) ||
        driver.cuMemHostRegister_v2(window.pages, size,
                                    CU_MEMHOSTREGISTER_DEVICEMAP | CU_MEMHOSTREGISTER_READ_ONLY))
        unmap(&window);
    else if (driver.cuMemHostGetDevicePointer_v2(&window.on_device, window.pages, 0))
        (void)close_window(workspace, &window);
    return window;
}

static int decode(struct loading *loading, const struct piece *first, const struct piece *end) {
    struct workspace *workspace = loading->workspace;
    struct floats_job *jobs = (struct floats_job *)workspace->staging;
    size_t count = 0;
    for (const struct piece *piece = first; piece < end; piece++)
        for (size_t i = 0; i < piece->run.count; i++)
            jobs[count++] =
                (struct floats_job){loading->chunks->addresses[piece->first + i],
                                    loading->in_use.on_device + piece->run.locations[i].offset,
                                    location_stored_size(&piece->run.locations[i])};
    loading->progress->total_bytes += count * CHUNK_SIZE;
    loading->progress->done_bytes += count * CHUNK_SIZE;
    return workspace_code(workspace, workspace->decode, jobs, count, workspace->side_stream);
}

/* It is registered while the GPU reads the last one. */
static int load_pack(struct loading *loading, const struct piece *first, const struct piece *end) {
    uint64_t size = 0, wanted_bytes = 0, count = 0;
    for (const struct piece *piece = first; piece < end; piece++) {
        size = MAX(size, piece->run.offset + piece->run.size);
        wanted_bytes += piece->run.size;
        count += piece->run.count;
    }
    struct window next = {0};
    if (wanted_bytes >= MAX(BYTES_MIN, size / 2) && count <= PACK_CHUNKS_MAX &&
        file_is_in_memory(first->run.fd))
        next = open_window(loading->workspace, first->run.fd, size);
    if (!next.pages) {
        for (const struct piece *piece = first; piece < end; piece++)
            leave_out(loading, piece->first, piece->run.count);
        return 0;
    }
    int result = close_window(loading->workspace, &loading->in_use);
    loading->in_use = next;
    return result < 0 ? result : decode(loading, first, end);
}

static int load_packs(struct loading *loading, struct snapshot *snapshot) {
    TRY(chunk_list_reserve(loading->rest, loading->chunks->count));
    TRY(list_pieces(loading, snapshot));
    for (size_t first = 0, end = 0; first < loading->count; first = end) {
        while (end < loading->count && loading->pieces[end].run.fd == loading->pieces[first].run.fd)
            end++;
        TRY(progress_check(loading->progress));
        TRY(load_pack(loading, loading->pieces + first, loading->pieces + end));
    }
    return close_window(loading->workspace, &loading->in_use);
}

int mapped_load(struct workspace *workspace, const struct chunk_list *chunks,
                struct snapshot *snapshot, struct progress *progress, struct chunk_list *ret_rest) {
    struct loading loading = {workspace, chunks, progress, .rest = ret_rest};
    int result = load_packs(&loading, snapshot);
    KEEPING_FAILURE((void)close_window(workspace, &loading.in_use));
    free(loading.pieces);
    return result;
}
