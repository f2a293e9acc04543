#include "shim/engine/reread.h"

#include "common/base/util.h"
#include "shim/engine/precopy.h"
#include "shim/engine/ram_tier.h"
#include "shim/objects/code/images.h"

#define TRUST_NS (300 * NS_PER_S)

/* What the contents in a log are to a resume. */
enum part {
    PART_REGIONS, /* it checks them, wherever it takes them from */
    PART_IMAGES,  /* those that lie in files: a replay reads them from the store */
    PART_UNREAD,
    PART_COUNT,
};

/* They belong to the task that has the turn. Times are the wall clock's, which unlike the monotonic
 * one goes on while the host sleeps. */
static struct blob_list {
    struct blob *items;
    size_t count, capacity;
} saved[PART_COUNT];
static struct {
    char id[SNAPSHOT_ID_SIZE];
    char store[PATH_MAX]; /* after a restore, since other stores may have that dump too */
    uint64_t time_ns;     /* 0 if another log has been stored since */
    bool is_from_tier, has_replayed;
} resumed;
static uint64_t regions_read_ns; /* when the store's copy of them was last written or read */
static bool trusts_regions, trusts_images;

int reread_count(void *context, uint64_t bytes) {
    struct task *task = context;
    task->progress.total_bytes += bytes;
    task->progress.done_bytes += bytes;
    return progress_check(&task->progress);
}

static bool is_recent(uint64_t time_ns) {
    return realtime_ns() - time_ns < TRUST_NS;
}

static int trust(const struct task *task, enum part part, bool *ret_trusts) {
    int result = store_writer_trust(task->writer, resumed.id, saved[part].items, saved[part].count);
    *ret_trusts = result == 1;
    return result;
}

/* A resume from the RAM tier has checked that, and not the store. It serves only a suspend that
 * keeps the tier, and not for long. */
int reread_spare_checked(struct task *task) {
    trusts_regions = trusts_images = false;
    if (task->request.operation != OPERATION_SUSPEND || task->request.verify ||
        !is_recent(resumed.time_ns) ||
        (*resumed.store && strcmp(resumed.store, task->store_path) != 0))
        return 0;
    bool keeps_tier = ram_tier_bytes() && ram_tier_limit(task) >= ram_tier_bytes();
    if (is_recent(regions_read_ns) && (!resumed.is_from_tier || keeps_tier))
        TRY(trust(task, PART_REGIONS, &trusts_regions));
    return resumed.has_replayed ? trust(task, PART_IMAGES, &trusts_images) : 0;
}

static int reread_regions(struct task *task) {
    CLEANUP(chunk_list_free) struct chunk_list present = {0};
    /* One that cannot be stopped just now is likely to hold what it did. */
    const struct chunk_list *chunks =
        precopy_stop_and_hash(task, &present) == 0 ? &present : &process.previous;
    task_release(task);
    return store_writer_reread(task->writer, chunks->hashes, chunks->count);
}

static int reread_part(const struct task *task, enum part part) {
    return store_writer_reread_blobs(task->writer, saved[part].items, saved[part].count);
}

int reread_ahead(struct task *task) {
    if (store_writer_is_first(task->writer))
        return 0;
    if (!trusts_regions)
        TRY(reread_regions(task));
    if (!trusts_images)
        TRY(reread_part(task, PART_IMAGES));
    TRY(reread_part(task, PART_UNREAD));
    task_end_phase(task, "reread");
    return 0;
}

static enum part part_of(const struct record *record, const struct image *image) {
    if (record->type == RECORD_REGION)
        return PART_REGIONS;
    return image && !image_bytes(image) ? PART_IMAGES : PART_UNREAD;
}

int reread_note_saved(const struct pending_snapshot *pending, const struct task *task) {
    resumed.time_ns = 0;
    if (task->request.operation != OPERATION_SNAPSHOT && !trusts_regions)
        regions_read_ns = realtime_ns();
    for (enum part part = 0; part < PART_COUNT; part++)
        saved[part].count = 0;
    for (size_t i = 0; i < pending->log.count; i++) {
        const struct record *record = &pending->log.records[i];
        struct blob_list *list = &saved[part_of(record, pending->images[i])];
        if (!record->content.size || record->type == RECORD_MANAGED || record->type == RECORD_ARRAY)
            continue; /* only a snapshot stores those two */
        TRY(array_reserve(&list->items, &list->capacity, list->count + 1, sizeof *list->items));
        list->items[list->count++] = record->content;
    }
    return 0;
}

void reread_note_resumed(const struct snapshot *snapshot) {
    COPY_TEXT(resumed.id, snapshot_info(snapshot)->id);
    *resumed.store = '\0';
    resumed.time_ns = realtime_ns();
    resumed.is_from_tier = ram_tier_bytes();
    resumed.has_replayed = process.engine == ENGINE_REPLAY;
    if (!resumed.is_from_tier)
        regions_read_ns = resumed.time_ns;
}

/* A copy has its module images from its own memory. */
void reread_note_restored(const char *id, const char *store) {
    COPY_TEXT(resumed.id, id);
    COPY_TEXT(resumed.store, store);
    resumed.time_ns = regions_read_ns = *store ? realtime_ns() : 0;
    resumed.is_from_tier = resumed.has_replayed = false;
}
