/* A hash table on disk, from chunks to packs and from packs to snapshots. docs/store.md gives the
 * bytes. Two processes that fill the same slot at once lose one of their hints. */
#include "common/store/disk_index.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/failure.h"

#define HINTS_MAGIC "GSNPIDX1"
#define BUCKET_SLOTS 64
#define BUCKET_SIZE (BUCKET_SLOTS * sizeof(struct slot))
#define NEW_BUCKET_LOAD 16 /* the first bucket fills up when this has about doubled */
#define END_ROWS 16
#define CROWD_CHUNKS ((uint64_t)1 << 21)
#define COLLECTION_PAUSE_NS (60 * NS_PER_S)

struct slot {
    uint64_t key, value; /* the value is 0 in a free one */
};

void hints_close(struct hints *hints) {
    (void)file_close(&hints->fd);
}

/* Other writers that have it open go on using it. */
static void discard(struct hints *hints) {
    (void)unlinkat(hints->store->root, HINTS_NAME, 0);
    hints_close(hints);
}

static struct hash checksum_of(const struct hints_header *header) {
    return hash_of(header, offsetof(struct hints_header, checksum));
}

static bool read_header(struct hints *hints) {
    struct hints_header *header = &hints->header;
    return pread_all(hints->fd, header, sizeof *header, 0) == 0 &&
           memcmp(header->magic, HINTS_MAGIC, sizeof header->magic) == 0 &&
           hash_equal(header->checksum, checksum_of(header));
}

static bool write_header(struct hints *hints) {
    hints->header.checksum = checksum_of(&hints->header);
    return file_write(hints->fd, &hints->header, sizeof hints->header, 0) == 0;
}

static void open_existing(struct hints *hints, const struct store *store) {
    *hints = (struct hints){store, .fd = file_open(store->root, HINTS_NAME, O_RDWR | O_NOFOLLOW)};
    struct stat status;
    if (!hints_are_open(hints) || fstat(hints->fd, &status) < 0 ||
        (uint64_t)status.st_size < 2 * BUCKET_SIZE || !read_header(hints))
        hints_close(hints);
    else
        hints->bucket_count = (uint64_t)status.st_size / BUCKET_SIZE - 1;
}

/* The header takes the place of the first bucket. */
static uint64_t bucket_offset(const struct hints *hints, uint64_t key) {
    return (1 + key % hints->bucket_count) * BUCKET_SIZE;
}

/* Finds the slot that has the key, or else a free one. Returns its offset, or 0. */
static uint64_t find_slot(const struct hints *hints, uint64_t key, uint64_t *ret_value) {
    struct slot bucket[BUCKET_SLOTS];
    uint64_t offset = bucket_offset(hints, key);
    *ret_value = 0;
    if (pread_all(hints->fd, bucket, sizeof bucket, offset))
        return 0;
    for (size_t i = 0; i < BUCKET_SLOTS; i++)
        if (bucket[i].key == key || !bucket[i].value) {
            *ret_value = bucket[i].value;
            return offset + i * sizeof *bucket;
        }
    return 0;
}

static uint64_t get(const struct hints *hints, uint64_t key) {
    uint64_t value;
    (void)find_slot(hints, key, &value);
    return value;
}

static bool put(const struct hints *hints, uint64_t key, uint64_t value) {
    uint64_t old;
    uint64_t offset = find_slot(hints, key, &old);
    return offset && (old == value || file_write(hints->fd, &(struct slot){key, value},
                                                 sizeof(struct slot), offset) == 0);
}

uint64_t hints_pack_of(const struct hints *hints, struct hash hash) {
    return get(hints, hash.low);
}

uint64_t hints_snapshot_of(const struct hints *hints, uint64_t pack_id) {
    return get(hints, pack_id);
}

void hints_prefetch(const struct hints *hints) {
    (void)posix_fadvise(hints->fd, 0, 0, POSIX_FADV_WILLNEED);
}

static bool put_chunks(const struct hints *hints, const struct pack_ref *ref) {
    AUTO_PACK struct pack pack = PACK_CLOSED;
    int result = pack_load(&pack, hints->store, ref);
    if (result < 0)
        return result != -OUTCOME_RETRY; /* a damaged pack has nothing to offer */
    for (size_t i = 0; i < pack.count; i++) {
        struct hash hash = pack.entries[i].hash;
        bool is_wanted = i < END_ROWS || i + END_ROWS >= pack.count || hash_is_landmark(hash);
        if (is_wanted && !put(hints, hash.low, ref->id))
            return false;
    }
    return true;
}

/* A pack's own slot is filled last, and so shows that its chunks are in. */
static bool put_packs(const struct hints *hints, const struct census *census) {
    for (size_t i = 0; i < census->count; i++) {
        const struct pack_record *record = &census->records[i];
        uint64_t known = hints_snapshot_of(hints, record->ref.id);
        if (known != record->snapshot_id && ((!known && !put_chunks(hints, &record->ref)) ||
                                             !put(hints, record->ref.id, record->snapshot_id)))
            return false;
    }
    return true;
}

/* As with a pack, any change to the folder changes an mtime that is an even second in the past. */
static uint64_t stamp_folder(const struct hints *hints) {
    uint64_t stamp_s = (realtime_ns() / NS_PER_S - 2) & ~(uint64_t)1;
    if (stamp_s == hints->header.stamp_s) /* the header must not hold before it is written */
        stamp_s -= 2;
    (void)futimens(hints->store->snapshots,
                   (struct timespec[]){{.tv_nsec = UTIME_OMIT}, {.tv_sec = (time_t)stamp_s}});
    return stamp_s;
}

bool hints_are_current(struct hints *hints) {
    struct stat status;
    return hints_are_open(hints) && read_header(hints) &&
           hash_equal(hints->header.boot, current_boot()) &&
           fstat(hints->store->snapshots, &status) == 0 &&
           (uint64_t)status.st_mtim.tv_sec == hints->header.stamp_s && !status.st_mtim.tv_nsec;
}

static uint64_t count_chunks(const struct census *census) {
    uint64_t count = 0;
    for (size_t i = 0; i < census->count; i++)
        count += census->records[i].ref.chunk_count;
    return count;
}

/* A store keeps its index until it has shrunk to half of what made it crowded. */
static bool is_crowded(const struct hints *hints, const struct census *census) {
    uint64_t factor = hints_are_open(hints) ? 2 : 1;
    return factor * census->snapshot_count >= hints->store->crowd_snapshots ||
           factor * count_chunks(census) >= CROWD_CHUNKS;
}

/* Takes a census, and drops an index that is full or no longer needed. Stamping comes first, so
 * that what changes during the census is seen by the next writer. */
static int catch_up(struct hints *hints, const char *replaced, uint64_t collected_ns,
                    struct census *census) {
    if (!hints_are_open(hints))
        return census_take(census, hints->store, replaced);
    /* A collector is often cut short by its program's exit, which should cost the next nothing. */
    uint64_t stamp_s = hints_are_current(hints) ? hints->header.stamp_s : stamp_folder(hints);
    TRY(census_take(census, hints->store, replaced));
    hints->header = (struct hints_header){HINTS_MAGIC,         stamp_s,
                                          collected_ns,        census->newest_ns,
                                          census->any_durable, .boot = current_boot()};
    if (!is_crowded(hints, census) || !put_packs(hints, census) || !write_header(hints))
        discard(hints);
    return 0;
}

/* Of writers that start together, the later ones mostly join the first. */
static void create(struct hints *hints, const struct census *census) {
    open_existing(hints, hints->store);
    if (hints_are_open(hints))
        return;
    uint64_t slots = count_chunks(census) / 64;
    for (size_t i = 0; i < census->count; i++)
        slots += 1 + MIN(census->records[i].ref.chunk_count, 2 * END_ROWS);
    uint64_t size = (slots / NEW_BUCKET_LOAD + 2) * BUCKET_SIZE;
    discard(hints);
    if (size > store_room(hints->store) / 16) /* the snapshot needs the room more */
        return;
    hints->fd = file_open(hints->store->root, HINTS_NAME, O_RDWR | O_CREAT | O_EXCL);
    hints->bucket_count = size / BUCKET_SIZE - 1;
    hints->header = (struct hints_header){.magic = HINTS_MAGIC};
    if (hints_are_open(hints) && (file_write(hints->fd, "", 1, size - 1) || !write_header(hints)))
        discard(hints);
}

int hints_start(struct hints *hints, const struct store *store, const char *replaced,
                struct census *census) {
    open_existing(hints, store);
    if (hints_are_current(hints)) {
        census->newest_ns = hints->header.newest_ns;
        census->any_durable = hints->header.any_durable;
        /* Only all the snapshots can tell which packs will go with the replaced one. */
        return replaced ? census_take(census, store, replaced) : 0;
    }
    TRY(catch_up(hints, replaced, 0, census));
    if (hints_are_open(hints) || !is_crowded(hints, census))
        return 0;
    create(hints, census);
    if (!hints_are_open(hints))
        return 0;
    census_free(census);
    *census = (struct census){0};
    return catch_up(hints, replaced, 0, census);
}

void hints_add(struct hints *hints, const struct manifest *manifest, size_t own_count,
               bool were_current) {
    uint64_t id;
    if (!hints_are_open(hints) || !file_name_parse(manifest->info.id, "", &id))
        return;
    uint64_t stamp_s = were_current ? stamp_folder(hints) : 0;
    for (size_t i = 0; i < manifest->pack_count; i++) {
        const struct pack_ref *ref = &manifest->packs[i];
        if ((i < own_count && !put_chunks(hints, ref)) || !put(hints, ref->id, id)) {
            discard(hints); /* the next writer makes one of the right size */
            return;
        }
    }
    if (!read_header(hints))
        return;
    hints->header.stamp_s = stamp_s;
    hints->header.newest_ns = MAX(hints->header.newest_ns, manifest->info.created_ns);
    hints->header.any_durable |= manifest->durable;
    (void)write_header(hints);
}

bool hints_spare_collection(const struct store *store) {
    AUTO_HINTS struct hints hints = HINTS_CLOSED;
    open_existing(&hints, store);
    return hints_are_current(&hints) &&
           realtime_ns() - hints.header.collected_ns < COLLECTION_PAUSE_NS;
}

int hints_take_census(struct census *census, const struct store *store) {
    AUTO_HINTS struct hints hints = HINTS_CLOSED;
    open_existing(&hints, store);
    return catch_up(&hints, NULL, realtime_ns(), census);
}
