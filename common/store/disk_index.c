/* A hash table on disk, from chunks to packs and from packs to snapshots. Two processes that fill
 * the same slot at once lose one of their entries.
 *
 * The file is blocks of 1,024 bytes: a struct disk_index_header, and then buckets of slots. A key
 * lies in the bucket whose number is the key modulo the number of buckets. The low half of a
 * chunk's hash is the key of a pack's id, and that is the key of a snapshot's. */
#include "common/store/disk_index.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/failure.h"

#define DISK_INDEX_MAGIC "GSNPIDX1"
#define BUCKET_SLOTS 64
#define BUCKET_SIZE (BUCKET_SLOTS * sizeof(struct slot))
#define NEW_BUCKET_LOAD 16 /* the first bucket fills up when this has about doubled */
#define END_ROWS 16
#define CROWD_CHUNKS ((uint64_t)1 << 21)
#define GC_PAUSE_NS (60 * NS_PER_S)

struct slot {
    uint64_t key, value; /* the value is 0 in a free one */
};

void disk_index_close(struct disk_index *index) {
    (void)file_close(&index->fd);
}

/* Other writers that have it open go on using it. */
static void discard(struct disk_index *index) {
    (void)unlinkat(index->store->root, DISK_INDEX_NAME, 0);
    disk_index_close(index);
}

static struct hash checksum_of(const struct disk_index_header *header) {
    return hash_of(header, offsetof(struct disk_index_header, checksum));
}

static bool read_header(struct disk_index *index) {
    struct disk_index_header *header = &index->header;
    return pread_all(index->fd, header, sizeof *header, 0) == 0 &&
           memcmp(header->magic, DISK_INDEX_MAGIC, sizeof header->magic) == 0 &&
           hash_equal(header->checksum, checksum_of(header));
}

static bool write_header(struct disk_index *index) {
    index->header.checksum = checksum_of(&index->header);
    return file_write(index->fd, &index->header, sizeof index->header, 0) == 0;
}

static void open_existing(struct disk_index *index, const struct store *store) {
    *index = (struct disk_index){
        store, .fd = file_open(store->root, DISK_INDEX_NAME, O_RDWR | O_NOFOLLOW)};
    struct stat status;
    if (!disk_index_is_open(index) || fstat(index->fd, &status) < 0 ||
        (uint64_t)status.st_size < 2 * BUCKET_SIZE || !read_header(index))
        disk_index_close(index);
    else
        index->bucket_count = (uint64_t)status.st_size / BUCKET_SIZE - 1;
}

/* The header takes the place of the first bucket. */
static uint64_t bucket_offset(const struct disk_index *index, uint64_t key) {
    return (1 + key % index->bucket_count) * BUCKET_SIZE;
}

/* Finds the slot that has the key, or else a free one. Returns its offset, or 0. */
static uint64_t find_slot(const struct disk_index *index, uint64_t key, uint64_t *ret_value) {
    struct slot bucket[BUCKET_SLOTS];
    uint64_t offset = bucket_offset(index, key);
    *ret_value = 0;
    if (pread_all(index->fd, bucket, sizeof bucket, offset))
        return 0;
    for (size_t i = 0; i < BUCKET_SLOTS; i++)
        if (bucket[i].key == key || !bucket[i].value) {
            *ret_value = bucket[i].value;
            return offset + i * sizeof *bucket;
        }
    return 0;
}

static uint64_t get(const struct disk_index *index, uint64_t key) {
    uint64_t value;
    (void)find_slot(index, key, &value);
    return value;
}

static bool put(const struct disk_index *index, uint64_t key, uint64_t value) {
    uint64_t old;
    uint64_t offset = find_slot(index, key, &old);
    return offset && (old == value || file_write(index->fd, &(struct slot){key, value},
                                                 sizeof(struct slot), offset) == 0);
}

uint64_t disk_index_pack_of(const struct disk_index *index, struct hash hash) {
    return get(index, hash.low);
}

uint64_t disk_index_snapshot_of(const struct disk_index *index, uint64_t pack_id) {
    return get(index, pack_id);
}

void disk_index_prefetch(const struct disk_index *index) {
    (void)posix_fadvise(index->fd, 0, 0, POSIX_FADV_WILLNEED);
}

static bool put_chunks(const struct disk_index *index, const struct pack_ref *ref) {
    AUTO_PACK struct pack pack = PACK_CLOSED;
    int result = pack_load(&pack, index->store, ref);
    if (result < 0)
        return result != -OUTCOME_RETRY; /* a damaged pack has nothing to offer */
    for (size_t i = 0; i < pack.count; i++) {
        struct hash hash = pack.entries[i].hash;
        bool is_wanted = i < END_ROWS || i + END_ROWS >= pack.count || hash_is_sampled(hash);
        if (is_wanted && !put(index, hash.low, ref->id))
            return false;
    }
    return true;
}

/* A pack's own slot is filled last, and so shows that its chunks are in. */
static bool put_packs(const struct disk_index *index, const struct pack_refs *pack_refs) {
    for (size_t i = 0; i < pack_refs->count; i++) {
        const struct pack_record *record = &pack_refs->records[i];
        uint64_t known = disk_index_snapshot_of(index, record->ref.id);
        if (known != record->snapshot_id && ((!known && !put_chunks(index, &record->ref)) ||
                                             !put(index, record->ref.id, record->snapshot_id)))
            return false;
    }
    return true;
}

/* As with a pack, any change to the folder changes an mtime that is an even second in the past. */
static uint64_t stamp_folder(const struct disk_index *index) {
    uint64_t stamp_s = (realtime_ns() / NS_PER_S - 2) & ~(uint64_t)1;
    if (stamp_s == index->header.stamp_s) /* the header must not hold before it is written */
        stamp_s -= 2;
    (void)futimens(index->store->snapshots,
                   (struct timespec[]){{.tv_nsec = UTIME_OMIT}, {.tv_sec = (time_t)stamp_s}});
    return stamp_s;
}

bool disk_index_is_current(struct disk_index *index) {
    struct stat status;
    return disk_index_is_open(index) && read_header(index) &&
           hash_equal(index->header.boot, current_boot()) &&
           fstat(index->store->snapshots, &status) == 0 &&
           (uint64_t)status.st_mtim.tv_sec == index->header.stamp_s && !status.st_mtim.tv_nsec;
}

static uint64_t count_chunks(const struct pack_refs *pack_refs) {
    uint64_t count = 0;
    for (size_t i = 0; i < pack_refs->count; i++)
        count += pack_refs->records[i].ref.chunk_count;
    return count;
}

/* A store keeps its index until it has shrunk to half of what made it crowded. */
static bool is_crowded(const struct disk_index *index, const struct pack_refs *pack_refs) {
    uint64_t factor = disk_index_is_open(index) ? 2 : 1;
    return factor * pack_refs->snapshot_count >= index->store->crowd_snapshots ||
           factor * count_chunks(pack_refs) >= CROWD_CHUNKS;
}

/* Reads the pack references, and drops an index that is full or no longer needed. Stamping comes
 * first, so that what changes meanwhile is seen by the next writer. */
static int catch_up(struct disk_index *index, const char *replaced, uint64_t last_gc_ns,
                    struct pack_refs *pack_refs) {
    if (!disk_index_is_open(index))
        return pack_refs_read(pack_refs, index->store, replaced);
    /* A gc is often cut short by its program's exit, which should cost the next nothing. */
    uint64_t stamp_s = disk_index_is_current(index) ? index->header.stamp_s : stamp_folder(index);
    TRY(pack_refs_read(pack_refs, index->store, replaced));
    index->header = (struct disk_index_header){
        DISK_INDEX_MAGIC,      stamp_s, last_gc_ns, pack_refs->newest_ns, pack_refs->any_durable,
        .boot = current_boot()};
    if (!is_crowded(index, pack_refs) || !put_packs(index, pack_refs) || !write_header(index))
        discard(index);
    return 0;
}

/* Of writers that start together, the later ones mostly join the first. */
static void create(struct disk_index *index, const struct pack_refs *pack_refs) {
    open_existing(index, index->store);
    if (disk_index_is_open(index))
        return;
    uint64_t slots = count_chunks(pack_refs) / 64;
    for (size_t i = 0; i < pack_refs->count; i++)
        slots += 1 + MIN(pack_refs->records[i].ref.chunk_count, 2 * END_ROWS);
    uint64_t size = (slots / NEW_BUCKET_LOAD + 2) * BUCKET_SIZE;
    discard(index);
    if (size > store_space(index->store) / 16) /* the snapshot needs the space more */
        return;
    index->fd = file_open(index->store->root, DISK_INDEX_NAME, O_RDWR | O_CREAT | O_EXCL);
    index->bucket_count = size / BUCKET_SIZE - 1;
    index->header = (struct disk_index_header){.magic = DISK_INDEX_MAGIC};
    if (disk_index_is_open(index) &&
        (file_write(index->fd, "", 1, size - 1) || !write_header(index)))
        discard(index);
}

int disk_index_start(struct disk_index *index, const struct store *store, const char *replaced,
                     struct pack_refs *pack_refs) {
    open_existing(index, store);
    if (disk_index_is_current(index)) {
        pack_refs->newest_ns = index->header.newest_ns;
        pack_refs->any_durable = index->header.any_durable;
        /* Only all the snapshots can tell which packs will go with the replaced one. */
        return replaced ? pack_refs_read(pack_refs, store, replaced) : 0;
    }
    TRY(catch_up(index, replaced, 0, pack_refs));
    if (disk_index_is_open(index) || !is_crowded(index, pack_refs))
        return 0;
    create(index, pack_refs);
    if (!disk_index_is_open(index))
        return 0;
    pack_refs_free(pack_refs);
    *pack_refs = (struct pack_refs){0};
    return catch_up(index, replaced, 0, pack_refs);
}

void disk_index_add(struct disk_index *index, const struct manifest *manifest, size_t own_count,
                    bool was_current) {
    uint64_t id;
    if (!disk_index_is_open(index) || !file_name_parse(manifest->info.id, "", &id))
        return;
    uint64_t stamp_s = was_current ? stamp_folder(index) : 0;
    for (size_t i = 0; i < manifest->pack_count; i++) {
        const struct pack_ref *ref = &manifest->packs[i];
        if ((i < own_count && !put_chunks(index, ref)) || !put(index, ref->id, id)) {
            discard(index); /* the next writer makes one of the right size */
            return;
        }
    }
    if (!read_header(index))
        return;
    index->header.stamp_s = stamp_s;
    index->header.newest_ns = MAX(index->header.newest_ns, manifest->info.created_ns);
    index->header.any_durable |= manifest->durable;
    (void)write_header(index);
}

bool disk_index_lets_gc_skip(const struct store *store) {
    AUTO_DISK_INDEX struct disk_index index = DISK_INDEX_CLOSED;
    open_existing(&index, store);
    return disk_index_is_current(&index) && realtime_ns() - index.header.last_gc_ns < GC_PAUSE_NS;
}

int disk_index_read_pack_refs(struct pack_refs *pack_refs, const struct store *store) {
    AUTO_DISK_INDEX struct disk_index index = DISK_INDEX_CLOSED;
    open_existing(&index, store);
    return catch_up(&index, NULL, realtime_ns(), pack_refs);
}
