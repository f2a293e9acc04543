#include "tools/snapctl/criu/pages.h"

#include <stdatomic.h>

#include "common/store/chunk_index.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/snapshot/metadata.h"

#define BATCH ((size_t)4) /* windows, which stay in a core's cache from the read to the write */
#define SHARE 32          /* a thread takes a page table's worth at once, and so its lock */

void pages_free(struct pages *pages) {
    page_map_free(&pages->map);
    free(pages->hashes);
}

struct pages_file {
    const struct page_map *map;
    int fd;
};

static int fetch_window(void *context, size_t number, void *buffer) {
    const struct pages_file *file = context;
    struct page_walk walk = page_walk(file->map, number, 1);
    size_t done = 0;
    for (struct page_run part; page_walk_next(&walk, &part);) {
        size_t place = part.address - walk.start;
        memset((char *)buffer + done, 0, place - done);
        int error = pread_all(file->fd, (char *)buffer + place, part.size, part.offset);
        if (error)
            return fail_errno(error, "cannot read the pages of CRIU's image");
        done = place + part.size;
    }
    memset((char *)buffer + done, 0, CHUNK_SIZE - done);
    return 0;
}

int pages_save(struct pages *pages, int fd, struct store_writer *writer, struct blob *ret_windows) {
    size_t count = pages->map.window_count;
    pages->hashes = allocate(count, sizeof *pages->hashes);
    TRY(store_writer_add_chunks(writer, fetch_window, &(struct pages_file){&pages->map, fd}, count,
                                pages->hashes));
    return store_writer_add_hashes(writer, pages->hashes, count, ret_windows);
}

static struct hash place_and_content(const struct pages *pages, size_t window) {
    struct hash hash = pages->hashes[window];
    return hash_of((uint64_t[]){pages->map.windows[window].address, hash.low, hash.high},
                   3 * sizeof(uint64_t));
}

static void make_eager(const struct pages *pages, size_t window) {
    struct page_walk walk = page_walk(&pages->map, window, 1);
    for (struct page_run part; page_walk_next(&walk, &part);)
        page_run_make_eager(&part);
}

int pages_keep_shared(struct pages *all, size_t count) {
    CLEANUP(index_free) struct index seen = {0};
    for (uint32_t owner = 0; owner < count && count > 1; owner++) {
        const struct pages *pages = &all[owner];
        TRY(index_reserve(&seen, pages->map.window_count));
        for (uint32_t window = 0; window < pages->map.window_count; window++) {
            struct location here = {place_and_content(pages, window), owner, .offset = window};
            const struct location *first = index_add(&seen, &here);
            if (first->pack != owner && !hash_is_of_zeros(pages->hashes[window])) {
                make_eager(&all[first->pack], first->offset);
                make_eager(pages, window);
            }
        }
    }
    return 0;
}

int pages_load(struct snapshot *snapshot, const json_t *memory, struct pages *pages) {
    struct blob map, windows;
    TRY(blob_from_json(json_object_get(memory, "map"), &map));
    TRY(blob_from_json(json_object_get(memory, "windows"), &windows));
    TRY(snapshot_load(snapshot, &map, &pages->map.bytes));
    TRY(seal_check(json_string_value(json_object_get(memory, "seal")), pages->map.bytes, map.size));
    pages->map.size = map.size;
    TRY(page_map_parse(&pages->map));
    if (windows.size != pages->map.window_count * CHUNK_SIZE)
        return fail(OUTCOME_DAMAGED, "snapshot %s is damaged: a pagemap does not match its pages",
                    snapshot_info(snapshot)->id);
    pages->hashes = allocate(pages->map.window_count, sizeof *pages->hashes);
    return snapshot_hashes(snapshot, &windows, pages->hashes);
}

struct copy_out {
    struct snapshot *snapshot;
    const struct pages *pages;
    const struct page_sink *sink;
    atomic_size_t next;
};

static bool is_chosen(const struct copy_out *job, const struct page_run *run) {
    enum page_choice choice = job->sink->choice;
    return choice == PAGES_ALL || (choice == PAGES_LAZY) == page_run_is_lazy(run);
}

static bool is_wanted(const struct copy_out *job, size_t window) {
    struct page_walk walk = page_walk(&job->pages->map, window, 1);
    for (struct page_run part; page_walk_next(&walk, &part);)
        if (is_chosen(job, &part))
            return !hash_is_of_zeros(job->pages->hashes[window]);
    return false;
}

/* How many wanted windows lie side by side in memory, from `first` on. */
static size_t batch_length(const struct copy_out *job, size_t first, size_t most) {
    const struct window *windows = job->pages->map.windows + first;
    size_t count = 0;
    while (count < most && windows[count].address == windows->address + count * CHUNK_SIZE &&
           is_wanted(job, first + count))
        count++;
    return count;
}

static int copy_out_batch(const struct copy_out *job, size_t first, size_t count, char *buffer) {
    const struct hash *hashes = job->pages->hashes + first;
    TRY(snapshot_read_unchecked(job->snapshot, hashes, count, buffer, NULL));
    for (size_t i = 0; i < count; i++)
        if (!hash_equal(hash_of(buffer + i * CHUNK_SIZE, CHUNK_SIZE), hashes[i]))
            return snapshot_mark_corrupt(job->snapshot, hashes[i]);

    struct page_walk walk = page_walk(&job->pages->map, first, count);
    for (struct page_run part; page_walk_next(&walk, &part);)
        if (is_chosen(job, &part))
            TRY(job->sink->put(job->sink->context, &part, buffer + (part.address - walk.start)));
    return 0;
}

/* From the top down. CRIU waits for the threads' own pages, and then goes on beside the heap's. */
static int copy_out_shares(struct copy_out *job) {
    AUTO_FREE char *buffer = must(aligned_alloc(PAGE_BYTES, BATCH * CHUNK_SIZE));
    size_t total = job->pages->map.window_count;
    for (size_t taken; (taken = atomic_fetch_add(&job->next, SHARE)) < total;)
        for (size_t end = total - taken, next = end - MIN(end, SHARE), count; next < end;
             next += MAX(count, 1)) {
            count = batch_length(job, next, MIN(BATCH, end - next));
            if (count)
                TRY(copy_out_batch(job, next, count, buffer));
        }
    return 0;
}

static int copy_out_some(void *context, unsigned worker) {
    (void)worker;
    struct copy_out *job = context;
    int result = copy_out_shares(job);
    if (result < 0)
        job->next = job->pages->map.window_count;
    return result;
}

int pages_copy_out(struct snapshot *snapshot, const struct pages *pages,
                   const struct page_sink *sink) {
    return run_parallel(worker_count(howmany(pages->map.window_count, SHARE)), copy_out_some,
                        &(struct copy_out){.snapshot = snapshot, .pages = pages, .sink = sink});
}
