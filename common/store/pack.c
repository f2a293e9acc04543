#include "common/store/pack.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <sys/stat.h>

#include "common/base/failure.h"

#define PACK_MAGIC "GSNPPACK"
#define PACK_VERSION 1
#define BACKDATING_MAX_S 4 /* of a pack's mtime */
#define SCAN_WINDOW (256 * KIB)

struct pack_footer {
    uint64_t id, mtime_s;
    uint32_t chunk_count, version;
    char magic[8];
    struct hash checksum; /* of the table, and the footer up to here */
};

_Static_assert(sizeof(struct pack_entry) == 32 && sizeof(struct pack_ref) == 40 &&
                   sizeof(struct pack_footer) == 48,
               "these are stored as they lie in memory");

/* The table and the footer. */
static size_t tail_size(size_t chunk_count) {
    return chunk_count * sizeof(struct pack_entry) + sizeof(struct pack_footer);
}

static struct hash tail_checksum(const struct pack_entry *tail, size_t chunk_count) {
    return hash_of(tail, tail_size(chunk_count) - sizeof(struct hash));
}

bool pack_fits(uint64_t data_size, size_t chunk_count) {
    return chunk_count <= PACK_CHUNKS_MAX && data_size + tail_size(chunk_count) <= PACK_SIZE_MAX;
}

bool pack_ref_is_sound(const struct pack_ref *ref) {
    return ref->size >= tail_size(ref->chunk_count) &&
           pack_fits(ref->size - tail_size(ref->chunk_count), ref->chunk_count);
}

static void set_mtime(int fd, uint64_t mtime_s) {
    /* Where this fails, the pack merely gets rehashed. */
    (void)futimens(fd, (struct timespec[]){{.tv_nsec = UTIME_OMIT}, {.tv_sec = (time_t)mtime_s}});
}

int pack_seal(int fd, uint64_t id, uint64_t data_size, const struct pack_entry *entries,
              size_t count, struct pack_ref *ret_ref) {
    AUTO_FREE struct pack_entry *tail = malloc(tail_size(count));
    if (!tail)
        return -ENOMEM;
    memcpy(tail, entries, count * sizeof *entries);

    /* An even second in the past: every file system can hold it, and any write changes it. */
    uint64_t now_ns = realtime_ns();
    struct pack_footer *footer = (void *)(tail + count);
    *footer = (struct pack_footer){.id = id,
                                   .mtime_s = (now_ns / NS_PER_S - 2) & ~(uint64_t)1,
                                   .chunk_count = (uint32_t)count,
                                   .version = PACK_VERSION,
                                   .magic = PACK_MAGIC};
    footer->checksum = tail_checksum(tail, count);
    TRY(file_write(fd, tail, tail_size(count), data_size));
    set_mtime(fd, footer->mtime_s);
    *ret_ref = (struct pack_ref){id, now_ns, (uint32_t)(data_size + tail_size(count)),
                                 (uint32_t)count, footer->checksum};
    return 0;
}

static int fail_pack(const struct pack *pack, enum outcome outcome, const char *what) {
    return fail(outcome, "pack %s/packs/%s %s", pack->store_path,
                file_name(pack->id, PACK_SUFFIX).text, what);
}

static int fail_to_read(const struct pack *pack, int error) {
    if (error == ENOENT || error == ENODATA)
        return fail_pack(pack, OUTCOME_DAMAGED, error == ENOENT ? "is missing" : "is cut short");
    int result = fail_errno(error, "cannot be read");
    if (error != EIO)
        return fail_pack(pack, (enum outcome)abs(result), failure_text());
    pack_mark_suspect(pack);
    return fail_pack(pack, OUTCOME_DAMAGED, failure_text());
}

int pack_open(struct pack *pack, const struct store *store, uint64_t id) {
    *pack = (struct pack){.fd = -ENOENT, .id = id, .store_path = store->path};
    if (store->packs >= 0)
        pack->fd = file_open(store->packs, file_name(id, PACK_SUFFIX).text, O_RDONLY);
    return pack->fd < 0 ? fail_to_read(pack, -pack->fd) : 0;
}

static bool has_sound_sizes(const struct pack_entry *entry) {
    if (entry->codec == CODEC_NONE)
        return entry->stored_size == entry->raw_size && entry->raw_size > 0 &&
               (entry->raw_size < CHUNK_SIZE ||
                (entry->raw_size == CHUNK_SIZE && entry->offset % PACK_ALIGNMENT == 0));
    return entry->raw_size == CHUNK_SIZE && entry->stored_size > 0 &&
           entry->stored_size <= CODED_SIZE_MAX && entry->offset % CODED_ALIGNMENT == 0;
}

static int check_entries(const struct pack *pack) {
    uint64_t end = 0;
    for (const struct pack_entry *entry = pack->entries; entry < pack->entries + pack->count;
         entry++) {
        if (entry->codec >= CODEC_END)
            return fail_pack(pack, OUTCOME_REFUSED, "uses a codec from a newer gpusnap");
        bool overlaps = entry->offset < end;
        end = (uint64_t)entry->offset + entry->stored_size;
        if (overlaps || end > pack->table_offset || !has_sound_sizes(entry))
            return fail_pack(pack, OUTCOME_DAMAGED, "has a malformed table");
    }
    return 0;
}

int pack_load(struct pack *pack, const struct store *store, const struct pack_ref *ref) {
    TRY(pack_open(pack, store, ref->id));
    struct stat status;
    if (fstat(pack->fd, &status) < 0)
        return fail_to_read(pack, errno);
    if (!S_ISREG(status.st_mode) || status.st_size != ref->size)
        return fail_pack(pack, OUTCOME_DAMAGED,
                         status.st_size < ref->size ? "is cut short" : "has been rewritten");

    pack->count = ref->chunk_count;
    pack->entries = malloc(tail_size(pack->count));
    if (!pack->entries)
        return fail_memory();
    pack->table_offset = ref->size - tail_size(pack->count);
    TRY(pack_read(pack, pack->table_offset, pack->entries, tail_size(pack->count)));

    const struct pack_footer *footer = (const void *)(pack->entries + pack->count);
    if (!hash_equal(footer->checksum, ref->checksum) ||
        !hash_equal(footer->checksum, tail_checksum(pack->entries, pack->count)))
        return fail_pack(pack, OUTCOME_DAMAGED, "has a damaged table");
    if (footer->version != PACK_VERSION)
        return fail_pack(pack, OUTCOME_REFUSED, "is from a newer gpusnap");
    pack->sealed_mtime_s = footer->mtime_s;
    pack->touched = (uint64_t)status.st_mtim.tv_sec != footer->mtime_s || status.st_mtim.tv_nsec;
    return check_entries(pack);
}

void pack_close(struct pack *pack) {
    (void)file_close(&pack->fd);
    free(TAKE(pack->entries));
}

int pack_index(const struct pack *pack, uint32_t number, struct index *index) {
    TRY(index_reserve(index, pack->count));
    for (size_t i = 0; i < pack->count; i++) {
        const struct pack_entry *entry = &pack->entries[i];
        if (i + INDEX_LOOKAHEAD < pack->count)
            index_prefetch(index, entry[INDEX_LOOKAHEAD].hash);
        struct location location = pack_location(entry, number);
        index_add(index, &location);
    }
    return 0;
}

int pack_read(const struct pack *pack, uint64_t offset, void *buffer, size_t size) {
    int error = pread_all(pack->fd, buffer, size, offset);
    return error ? fail_to_read(pack, error) : 0;
}

/* Decodes it into `raw` if it is coded; with NULL, only for the check. */
static int rehash(const struct pack *pack, uint64_t offset, const struct packed *chunk,
                  struct hash hash, void *raw) {
    AUTO_FREE void *own = chunk->codec && !raw ? malloc(CHUNK_SIZE) : NULL;
    raw = raw ? raw : own;
    if (chunk->codec)
        TRY(raw ? codec_decode(chunk, raw) : fail_memory());
    struct hash found =
        chunk->codec ? hash_of(raw, CHUNK_SIZE) : hash_of(chunk->bytes, chunk->size);
    return hash_equal(found, hash) ? 0 : pack_mark_corrupt(pack, offset);
}

static int read_and_rehash(const struct pack *pack, const struct location *location,
                           struct packed *chunk, void *raw) {
    chunk->size = location_stored_size(location);
    chunk->codec = location->codec;
    TRY(pack_read(pack, location->offset, chunk->bytes, chunk->size));
    return rehash(pack, location->offset, chunk, location->hash, raw);
}

int pack_read_chunk(const struct pack *pack, const struct location *location, void *buffer) {
    AUTO_FREE void *coded = location->codec ? malloc(location->coded_size) : NULL;
    if (location->codec && !coded)
        return fail_memory();
    return read_and_rehash(pack, location, &(struct packed){.bytes = coded ? coded : buffer},
                           buffer);
}

int pack_read_packed(const struct pack *pack, const struct location *location,
                     struct packed *chunk) {
    return read_and_rehash(pack, location, chunk, NULL);
}

static uint64_t entry_end(const struct pack_entry *entry) {
    return (uint64_t)entry->offset + entry->stored_size;
}

/* A reader may have found a suspect pack's bytes wrong though they are as they were written. */
static int read_digests(const struct pack *pack, uint64_t *ret_digests) {
    size_t size = pack->count * sizeof *ret_digests;
    if (pack->touched || pack->table_offset < size)
        return 0;
    return pack_read(pack, pack->table_offset - size, ret_digests, size);
}

int pack_scan(const struct pack *pack, const bool *wanted, chunk_visitor *visit, void *context) {
    AUTO_FREE char *window = malloc(SCAN_WINDOW);
    AUTO_FREE uint64_t *digests = calloc(pack->count + 1, sizeof *digests);
    if (!window || !digests)
        return fail_memory();
    TRY(read_digests(pack, digests));
    const struct pack_entry *entries = pack->entries;
    for (size_t first = 0, end; first < pack->count; first = end) {
        end = first + 1;
        if (wanted && !wanted[first])
            continue;
        uint64_t start = entries[first].offset - entries[first].offset % CODED_ALIGNMENT;
        while (end < pack->count && (!wanted || wanted[end]) &&
               entry_end(&entries[end]) - start <= SCAN_WINDOW)
            end++;
        TRY(pack_read(pack, start, window, entry_end(&entries[end - 1]) - start));
        for (size_t i = first; i < end; i++) {
            const struct pack_entry *entry = &entries[i];
            struct packed chunk = {window + (entry->offset - start), entry->stored_size,
                                   entry->codec};
            if (!digests[i] || digests[i] != pack_digest_of(entry->hash, &chunk))
                TRY(rehash(pack, entry->offset, &chunk, entry->hash, NULL));
            if (visit)
                TRY(visit(context, entry->hash, &chunk));
        }
    }
    return 0;
}

void pack_mark_suspect(const struct pack *pack) {
    (void)futimens(pack->fd, NULL);
}

int pack_is_whole(const struct store *store, const struct pack_ref *ref, bool rehashes) {
    AUTO_PACK struct pack pack = PACK_CLOSED;
    int result = pack_load(&pack, store, ref);
    if (result == 0 && (rehashes || pack.touched))
        result = pack_scan(&pack, NULL, NULL, NULL);
    if (result == 0 && pack.touched)
        set_mtime(pack.fd, pack.sealed_mtime_s);
    return result == -OUTCOME_RETRY ? result : result == 0;
}

/* The birth time is the more exact, but that of a copied pack says nothing. */
uint64_t pack_begun_ns(const struct store *store, uint64_t id) {
    AUTO_PACK struct pack pack = PACK_CLOSED;
    struct pack_footer footer = {0};
    struct statx status;
    if (pack_open(&pack, store, id) < 0 ||
        statx(pack.fd, "", AT_EMPTY_PATH, STATX_SIZE | STATX_BTIME, &status) < 0 ||
        (status.stx_size >= sizeof footer &&
         pread_all(pack.fd, &footer, sizeof footer, status.stx_size - sizeof footer)))
        return 0;
    if (memcmp(footer.magic, PACK_MAGIC, sizeof footer.magic) != 0)
        return UINT64_MAX;
    uint64_t born_s = (uint64_t)status.stx_btime.tv_sec;
    if (status.stx_mask & STATX_BTIME && born_s < footer.mtime_s + BACKDATING_MAX_S)
        return born_s * NS_PER_S + status.stx_btime.tv_nsec;
    return footer.mtime_s * NS_PER_S;
}

int pack_mark_corrupt(const struct pack *pack, uint64_t offset) {
    pack_mark_suspect(pack);
    failure_set("is damaged: the chunk at offset %" PRIu64 " does not match its hash", offset);
    return fail_pack(pack, OUTCOME_DAMAGED, failure_text());
}
