/* Fills one pack after another. A failure sticks, so a pack with a gap is never completed. */
#include <errno.h>
#include <stdatomic.h>
#include <string.h>
#include <unistd.h>

#include "common/base/failure.h"
#include "common/base/huge_pages.h"
#include "common/store/writer_internal.h"

#define STAGE_SIZE MIB
#define BATCH_CHUNKS 32

#define EXTENT_SIZE (4 * MIB)
#define EXTENT_CPU_NS_MAX (20 * NS_PER_MS) /* past this the kernel is compacting memory for it */

#define SPREAD_SHARE 64
#define SPREAD_CHUNKS_MIN 256 /* for each thread: a small job should not leave many small packs */

struct pack_writer {
    struct store_writer *writer;
    struct pack_writer *next_idle;
    int error;
    int fd; /* negative until the pack's first write */
    uint64_t id;
    size_t number; /* its place in writer->packs */
    struct pack_entry *entries;
    uint64_t *digests; /* one for each entry */
    size_t count, capacity, digest_capacity;
    bool has_coded;
    uint64_t written;
    /* The end of the huge pages ahead of that: 0 for none yet, UINT64_MAX for no more. */
    uint64_t extent_end;
    char *stage; /* holds the `staged` bytes that follow those written */
    size_t staged;
    struct compressor *compressor;
};

int pack_writer_new(struct store_writer *writer, struct pack_writer **ret_packs) {
    struct pack_writer *packs = malloc(sizeof *packs);
    if (!packs)
        return fail_memory();
    *packs = (struct pack_writer){.writer = writer, .fd = -1};
    *ret_packs = packs;
    return 0;
}

static void pack_writer_free(struct pack_writer *packs) {
    (void)file_close(&packs->fd);
    free(packs->entries);
    free(packs->digests);
    free(packs->stage);
    compressor_free(packs->compressor);
    free(packs);
}

static int check(struct pack_writer *packs, int error) {
    if (!packs->error)
        packs->error = error;
    return packs->error ? store_writer_fail(packs->writer, packs->error) : 0;
}

static int register_pack(struct pack_writer *packs) {
    struct store_writer *writer = packs->writer;
    LOCK_SCOPE(&writer->lock);
    TRY(array_reserve(&writer->packs, &writer->pack_capacity, writer->pack_count + 1,
                      sizeof *writer->packs));
    packs->number = writer->pack_count++;
    writer->packs[packs->number] = (struct pack_ref){.id = packs->id};
    return 0;
}

static int start_pack(struct pack_writer *packs) {
    int folder = packs->writer->store->packs;
    packs->fd = file_create(folder, PACK_SUFFIX, &packs->id);
    if (packs->fd < 0)
        return packs->fd;
    if (register_pack(packs) == 0)
        return 0;
    (void)unlinkat(folder, file_name(packs->id, PACK_SUFFIX).text, 0);
    return -ENOMEM;
}

/* In RAM, the first read of small pages takes twice as long as a later one, and the GPU cannot read
 * them where they lie. The kernel can only be asked for them ahead of the writes. */
static bool add_extent(const struct pack_writer *packs, uint64_t start) {
    if (!file_is_in_memory(packs->fd) || store_space(packs->writer->store) < GIB)
        return false;
    uint64_t start_ns = thread_cpu_ns();
    for (uint64_t at = start; at < start + EXTENT_SIZE; at += HUGE_PAGE)
        if (file_write(packs->fd, "", 1, at + HUGE_PAGE - 1) < 0)
            return false;
    return huge_collapse(packs->fd, start, EXTENT_SIZE) &&
           thread_cpu_ns() - start_ns < EXTENT_CPU_NS_MAX;
}

static int append(struct pack_writer *packs, const struct iovec *pieces, size_t count) {
    if (packs->fd < 0)
        TRY(check(packs, start_pack(packs)));
    uint64_t size = 0, headroom = packs->writer->headroom_bytes;
    for (size_t i = 0; i < count; i++)
        size += pieces[i].iov_len;
    /* The program may be writing to the same disk, so a snapshot that may not fit must not fill
     * it. */
    if (headroom && store_space(packs->writer->store) < headroom + size)
        return check(packs, -ENOSPC);
    if (packs->written + size > MAX(packs->extent_end, HUGE_PAGE)) {
        uint64_t start = round_up(packs->written, HUGE_PAGE);
        packs->extent_end = add_extent(packs, start) ? start + EXTENT_SIZE : UINT64_MAX;
    }
    TRY(check(packs, file_write_pieces(packs->fd, pieces, count, packs->written)));
    packs->written += size;
    return 0;
}

static int flush(struct pack_writer *packs) {
    if (packs->staged)
        TRY(append(packs, &(struct iovec){packs->stage, packs->staged}, 1));
    packs->staged = 0;
    return 0;
}

static int complete_pack(struct pack_writer *packs) {
    TRY(check(packs, 0));
    if (packs->count == 0)
        return 0;
    TRY(flush(packs));
    struct iovec digests = {packs->digests, packs->count * sizeof *packs->digests};
    if (packs->has_coded)
        TRY(append(packs, &digests, 1));
    if (packs->extent_end && ftruncate(packs->fd, (off_t)packs->written) < 0)
        return check(packs, -errno);
    struct pack_ref ref;
    TRY(check(packs,
              pack_seal(packs->fd, packs->id, packs->written, packs->entries, packs->count, &ref)));
    TRY(check(packs, file_close(&packs->fd)));
    dedup_deliver(packs->writer->dedup, packs->entries, packs->count);
    packs->count = 0;
    packs->written = packs->extent_end = 0;
    packs->has_coded = false;

    LOCK_SCOPE(&packs->writer->lock);
    packs->writer->packs[packs->number] = ref;
    return 0;
}

/* Moves on to a new pack if this one could not take the chunks. */
static int reserve_in_pack(struct pack_writer *packs, size_t size, size_t count) {
    TRY(check(packs, 0));
    size_t rows = packs->count + count;
    if (!pack_fits(packs->written + packs->staged + size + rows * sizeof *packs->digests, rows))
        TRY(complete_pack(packs));
    TRY(array_reserve(&packs->digests, &packs->digest_capacity, packs->count + count,
                      sizeof *packs->digests));
    return array_reserve(&packs->entries, &packs->capacity, packs->count + count,
                         sizeof *packs->entries);
}

static size_t padding_at(uint64_t end, const struct packed *chunk) {
    size_t alignment = chunk->size == CHUNK_SIZE      ? PACK_ALIGNMENT
                       : chunk->codec == CODEC_FLOATS ? PACK_LINE_SIZE
                       : chunk->codec                 ? CODED_ALIGNMENT
                                                      : 1;
    return round_up(end, alignment) - end;
}

static void add_entry(struct pack_writer *packs, struct hash hash, uint64_t offset,
                      const struct packed *chunk) {
    packs->has_coded |= chunk->codec != CODEC_NONE;
    packs->digests[packs->count] = pack_digest_of(hash, chunk);
    packs->entries[packs->count++] = (struct pack_entry){
        hash, (uint32_t)offset, chunk->size, chunk->codec ? CHUNK_SIZE : chunk->size, chunk->codec};
}

static int add_batch(struct pack_writer *packs, const struct hash *hashes,
                     const struct packed *chunks, size_t count) {
    static const char zeros[PACK_ALIGNMENT];
    struct iovec pieces[2 * BATCH_CHUNKS];
    TRY(reserve_in_pack(packs, count * CHUNK_SIZE + PACK_ALIGNMENT, count));
    uint64_t end = packs->written;
    for (size_t i = 0; i < count; i++) {
        struct packed chunk = chunks[i];
        compress_chunk(&packs->writer->policy, &packs->compressor, &chunk);
        if (chunk.bytes != chunks[i].bytes)
            memcpy(chunks[i].bytes, chunk.bytes, chunk.size);
        size_t padding = padding_at(end, &chunk);
        pieces[2 * i] = (struct iovec){(void *)zeros, padding};
        pieces[2 * i + 1] = (struct iovec){chunks[i].bytes, chunk.size};
        add_entry(packs, hashes[i], end + padding, &chunk);
        end += padding + chunk.size;
    }
    return append(packs, pieces, 2 * count);
}

int pack_writer_add(struct pack_writer *packs, const struct hash *hashes,
                    const struct packed *chunks, size_t count) {
    for (size_t done = 0; done < count; done += BATCH_CHUNKS)
        TRY(add_batch(packs, hashes + done, chunks + done, MIN(count - done, BATCH_CHUNKS)));
    return 0;
}

int pack_writer_finish(struct pack_writer *packs) {
    if (!packs)
        return 0;
    int result = complete_pack(packs);
    pack_writer_free(packs);
    return result;
}

static size_t padding_before(const struct pack_writer *packs, const struct packed *chunk) {
    return padding_at(packs->written + packs->staged, chunk);
}

static void *place_of(const struct pack_writer *packs, const struct packed *chunk) {
    return packs->stage + packs->staged + padding_before(packs, chunk);
}

static int make_stage(struct pack_writer *packs, const struct packed *chunk) {
    if (!packs->stage)
        packs->stage = malloc(STAGE_SIZE);
    if (!packs->stage)
        return fail_memory();
    TRY(reserve_in_pack(packs, padding_before(packs, chunk) + chunk->size, 1));
    size_t padding = padding_before(packs, chunk);
    if (packs->staged + padding + chunk->size > STAGE_SIZE)
        TRY(flush(packs));
    memset(packs->stage + packs->staged, 0, padding);
    return 0;
}

static void keep(struct pack_writer *packs, struct hash hash, const struct packed *chunk) {
    if (chunk->bytes != place_of(packs, chunk))
        memcpy(place_of(packs, chunk), chunk->bytes, chunk->size);
    packs->staged += padding_before(packs, chunk);
    add_entry(packs, hash, packs->written + packs->staged, chunk);
    packs->staged += chunk->size;
}

int pack_writer_stage(struct pack_writer *packs, size_t size, void **ret_place) {
    struct packed chunk = {.size = (uint32_t)size};
    TRY(make_stage(packs, &chunk));
    *ret_place = place_of(packs, &chunk);
    return 0;
}

void pack_writer_keep(struct pack_writer *packs, struct hash hash, size_t size) {
    struct packed chunk = {.size = (uint32_t)size};
    chunk.bytes = place_of(packs, &chunk);
    compress_chunk(&packs->writer->policy, &packs->compressor, &chunk);
    keep(packs, hash, &chunk);
}

int pack_writer_put(struct pack_writer *packs, struct hash hash, const struct packed *chunk) {
    TRY(make_stage(packs, chunk));
    keep(packs, hash, chunk);
    return 0;
}

static struct pack_writer *take_idle(struct store_writer *writer) {
    LOCK_SCOPE(&writer->lock);
    struct pack_writer *packs = writer->idle;
    if (packs)
        writer->idle = packs->next_idle;
    return packs;
}

int pack_writer_acquire(struct store_writer *writer, struct pack_writer **ret_packs) {
    *ret_packs = take_idle(writer);
    return *ret_packs ? 0 : pack_writer_new(writer, ret_packs);
}

void pack_writer_release(struct pack_writer **packs) {
    if (!*packs)
        return;
    struct store_writer *writer = (*packs)->writer;
    LOCK_SCOPE(&writer->lock);
    (*packs)->next_idle = writer->idle;
    writer->idle = TAKE(*packs);
}

struct spread {
    struct store_writer *writer;
    size_t count;
    chunk_adder *add;
    void *context;
    atomic_size_t next;
};

static int add_shares(struct spread *spread) {
    CLEANUP(pack_writer_release) struct pack_writer *packs = NULL;
    TRY(pack_writer_acquire(spread->writer, &packs));
    for (size_t first; (first = atomic_fetch_add(&spread->next, SPREAD_SHARE)) < spread->count;)
        for (size_t i = first; i < MIN(first + SPREAD_SHARE, spread->count); i++)
            TRY(spread->add(spread->context, packs, i));
    return 0;
}

static int add_some(void *context, unsigned worker) {
    (void)worker;
    struct spread *spread = context;
    int result = add_shares(spread);
    if (result < 0)
        spread->next = spread->count;
    return result;
}

int pack_writer_spread(struct store_writer *writer, size_t count, chunk_adder *add, void *context) {
    return run_parallel(worker_count(howmany(count, SPREAD_CHUNKS_MIN)), add_some,
                        &(struct spread){writer, count, add, .context = context});
}

int pack_writer_finish_idle(struct store_writer *writer) {
    while (writer->idle)
        TRY(pack_writer_finish(take_idle(writer)));
    return 0;
}

void pack_writer_discard_idle(struct store_writer *writer) {
    while (writer->idle)
        pack_writer_free(take_idle(writer));
}
