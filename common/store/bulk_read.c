/* Reads chunks in bulk: from the page cache if it has them, and otherwise past it. */
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/base/failure.h"
#include "common/store/pack.h"
#include "common/store/reader.h"

#define SAMPLED_PAGES 16
#define COLD_SIZE_MIN (4 * MIB) /* a smaller pack is soon read, and then stays at hand */

/* The mapping is never touched, so a file that shrinks raises no signal. */
static bool is_mostly_cached(int fd, uint64_t size) {
    char *pages = mmap(NULL, size, PROT_NONE, MAP_SHARED, fd, 0);
    if (pages == MAP_FAILED)
        return true;
    unsigned cached = 0;
    for (uint64_t i = 0; i < SAMPLED_PAGES; i++) {
        unsigned char state = 1;
        uint64_t page = size / PAGE_BYTES * (2 * i + 1) / SAMPLED_PAGES / 2;
        (void)mincore(pages + page * PAGE_BYTES, PAGE_BYTES, &state);
        cached += state & 1;
    }
    (void)munmap(pages, size);
    return cached > SAMPLED_PAGES / 2;
}

bool pack_is_cold(struct pack *pack, uint64_t size) {
    signed char warmth = __atomic_load_n(&pack->warmth, __ATOMIC_RELAXED);
    if (!warmth) {
        bool is_warm =
            size < COLD_SIZE_MIN || file_is_in_memory(pack->fd) || is_mostly_cached(pack->fd, size);
        warmth = is_warm ? 1 : -1;
        __atomic_store_n(&pack->warmth, warmth, __ATOMIC_RELAXED);
    }
    return warmth < 0;
}

/* O_DIRECT belongs to the open file, which other threads share. The store may have been deleted, so
 * the way to another is through /proc. */
static bool read_direct(const struct chunk_run *run, char *buffer, uint64_t needed) {
    char path[48];
    (void)snprintf(path, sizeof path, "/proc/thread-self/fd/%d", run->fd);
    AUTO_FILE int fd = file_open(AT_FDCWD, path, O_RDONLY | O_DIRECT);
    return fd >= 0 && pread(fd, buffer, run->size, (off_t)run->offset) >= (ssize_t)needed;
}

static struct packed chunk_of(const struct chunk_run *run, size_t number, char *buffer) {
    const struct location *location = &run->locations[number];
    return (struct packed){buffer + (location->offset - run->offset),
                           location_stored_size(location), run->codec};
}

/* Whatever keeps the direct read from working, the ordinary one copes with it or explains it. */
static int read_run(const struct chunk_run *run, char *buffer) {
    struct packed last = chunk_of(run, run->count - 1, buffer);
    uint64_t needed = (uint64_t)((char *)last.bytes - buffer) + last.size;
    if (run->is_cold && (uintptr_t)buffer % PACK_ALIGNMENT == 0 && read_direct(run, buffer, needed))
        return 0;
    return pack_read(run->pack, run->offset, buffer, needed);
}

/* From the last, since each raw chunk covers only its own coded bytes and those of later ones. */
static int decode_in_place(const struct chunk_run *run, char *buffer) {
    AUTO_FREE void *copy = malloc(CODED_SIZE_MAX);
    if (!copy)
        return fail_memory();
    for (size_t i = run->count; i-- > 0;) {
        struct packed chunk = chunk_of(run, i, buffer);
        chunk.bytes = memcpy(copy, chunk.bytes, chunk.size);
        TRY(codec_decode(&chunk, buffer + i * CHUNK_SIZE));
    }
    return 0;
}

int snapshot_read_unchecked(struct snapshot *snapshot, const struct hash *hashes, size_t count,
                            void *buffer, struct packed *ret_chunks) {
    for (size_t done = 0; done < count;) {
        char *target = (char *)buffer + done * CHUNK_SIZE;
        struct chunk_run run = {.count = 1};
        if (!hash_is_of_zeros(hashes[done]) && snapshot_is_supplied(snapshot, hashes[done])) {
            struct packed chunk = {.bytes = target};
            TRY(snapshot_read_supplied(snapshot, hashes[done], CHUNK_SIZE, ret_chunks, &chunk));
            if (ret_chunks)
                ret_chunks[done] = chunk;
            done++;
            continue;
        }
        if (hash_is_of_zeros(hashes[done])) {
            memset(target, 0, CHUNK_SIZE);
        } else {
            TRY(snapshot_find_run(snapshot, hashes + done, count - done, &run));
            TRY(read_run(&run, target));
        }
        bool stays_coded = run.codec == CODEC_FLOATS && ret_chunks;
        if (run.codec && !stays_coded)
            TRY(decode_in_place(&run, target));
        for (size_t i = 0; ret_chunks && i < run.count; i++)
            ret_chunks[done + i] =
                stays_coded ? chunk_of(&run, i, target)
                            : (struct packed){target + i * CHUNK_SIZE, CHUNK_SIZE, CODEC_NONE};
        done += run.count;
    }
    return 0;
}
