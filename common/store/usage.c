#include "common/store/usage.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/failure.h"
#include "common/store/manifest.h"

struct survey {
    struct ledger *ledger;
    const struct store *store;
};

static struct hash key_of(uint64_t pack_id) {
    return hash_of(&pack_id, sizeof pack_id);
}

/* 0 for one that has just been deleted. */
static uint64_t size_of(int folder, const char *name) {
    struct stat status;
    return fstatat(folder, name, &status, AT_SYMLINK_NOFOLLOW) < 0 ? 0 : (uint64_t)status.st_size;
}

/* Trying for the lock is the only test that reaches other namespaces and hosts. */
static bool is_locked(int folder, const char *name) {
    AUTO_LOCKED_FILE int fd = file_open(folder, name, O_RDWR); /* as NFS needs */
    if (fd < 0)
        fd = file_open(folder, name, O_RDONLY);
    return fd >= 0 && file_lock(fd, LOCK_EX, 0) == EWOULDBLOCK;
}

static int note_pack(void *context, const char *name) {
    const struct survey *survey = context;
    struct ledger *ledger = survey->ledger;
    uint64_t id;
    if (file_name_parse(name, DEAD_SUFFIX, &id))
        ledger->total_bytes += size_of(survey->store->packs, name);
    if (!file_name_parse(name, PACK_SUFFIX, &id))
        return 0;
    TRY(index_reserve(&ledger->by_id, 1));
    TRY(array_reserve(&ledger->packs, &ledger->pack_capacity, ledger->pack_count + 1,
                      sizeof *ledger->packs));
    uint64_t bytes = size_of(survey->store->packs, name);
    index_add(&ledger->by_id,
              &(struct location){.hash = key_of(id), .pack = (uint32_t)ledger->pack_count});
    ledger->packs[ledger->pack_count++] = (struct ledger_pack){.bytes = bytes};
    ledger->total_bytes += bytes;
    return 0;
}

static int note_part(void *context, const char *name) {
    const struct survey *survey = context;
    uint64_t id;
    if (file_name_parse(name, PART_SUFFIX, &id))
        survey->ledger->total_bytes += size_of(survey->store->snapshots, name);
    return 0;
}

static int note_uses(struct ledger *ledger, struct ledger_entry *entry,
                     const struct manifest *manifest) {
    TRY(array_reserve(&ledger->uses, &ledger->use_capacity,
                      ledger->use_count + manifest->pack_count + 1, sizeof *ledger->uses));
    for (size_t i = 0; i < manifest->pack_count; i++) {
        const struct location *found = index_find(&ledger->by_id, key_of(manifest->packs[i].id));
        entry->lacks_data |= !found || ledger->packs[found->pack].bytes != manifest->packs[i].size;
        if (!found)
            continue;
        ledger->uses[ledger->use_count++] = found->pack;
        entry->use_count++;
        struct ledger_pack *pack = &ledger->packs[found->pack];
        if (entry->is_pinned && !pack->is_pinned) {
            pack->is_pinned = true;
            ledger->pinned_bytes += pack->bytes;
        }
    }
    return 0;
}

static int note_snapshot(void *context, const char *id, int result,
                         const struct manifest *manifest) {
    const struct survey *survey = context;
    struct ledger *ledger = survey->ledger;
    TRY(array_reserve(&ledger->entries, &ledger->capacity, ledger->count + 1,
                      sizeof *ledger->entries));
    struct file_name name = file_name(strtoull(id, NULL, 16), SNAPSHOT_SUFFIX);
    struct stat status = {0};
    (void)fstatat(survey->store->snapshots, name.text, &status, AT_SYMLINK_NOFOLLOW);

    struct ledger_entry *entry = &ledger->entries[ledger->count++];
    *entry = (struct ledger_entry){.is_unreadable = result < 0,
                                   .is_newer = result == -OUTCOME_REFUSED,
                                   .is_pinned = is_locked(survey->store->snapshots, name.text),
                                   .is_dropped = true,
                                   .file_bytes = (uint64_t)status.st_size,
                                   .device = status.st_dev,
                                   .inode = status.st_ino,
                                   .first_use = ledger->use_count};
    if (result == 0) {
        entry->info = manifest->info;
        TRY(note_uses(ledger, entry, manifest));
    }
    COPY_TEXT(entry->info.id, id);
    ledger->total_bytes += entry->file_bytes;
    ledger->pinned_bytes += entry->is_pinned ? entry->file_bytes : 0;
    ledger_set_dropped(ledger, entry, false);
    return 0;
}

int ledger_take(struct ledger *ledger, const struct store *store) {
    struct survey survey = {ledger, store};
    ledger->is_being_written = store->root >= 0 && is_locked(store->root, MARKER_NAME);
    ledger->lacks_marker = store->packs >= 0 && faccessat(store->root, MARKER_NAME, F_OK, 0) < 0;
    TRY(folder_each(store->packs, note_pack, &survey));
    TRY(folder_each(store->snapshots, note_part, &survey));
    TRY(manifest_each(store, note_snapshot, &survey));
    if (ledger->count)
        qsort(ledger->entries, ledger->count, sizeof *ledger->entries, snapshot_compare_age);
    return 0;
}

void ledger_free(struct ledger *ledger) {
    free(ledger->entries);
    free(ledger->packs);
    free(ledger->uses);
    index_free(&ledger->by_id);
}

static struct ledger_pack *pack_of(const struct ledger *ledger, const struct ledger_entry *entry,
                                   size_t number) {
    return &ledger->packs[ledger->uses[entry->first_use + number]];
}

static uint64_t sum(const struct ledger *ledger, const struct ledger_entry *entry,
                    size_t users_max) {
    uint64_t bytes = entry->file_bytes;
    for (size_t i = 0; i < entry->use_count; i++)
        if (pack_of(ledger, entry, i)->users <= users_max)
            bytes += pack_of(ledger, entry, i)->bytes;
    return bytes;
}

uint64_t ledger_bytes(const struct ledger *ledger, const struct ledger_entry *entry) {
    return sum(ledger, entry, SIZE_MAX);
}

uint64_t ledger_bytes_alone(const struct ledger *ledger, const struct ledger_entry *entry) {
    return sum(ledger, entry, !entry->is_dropped);
}

void ledger_set_dropped(struct ledger *ledger, struct ledger_entry *entry, bool is_dropped) {
    if (entry->is_dropped == is_dropped)
        return;
    entry->is_dropped = is_dropped;
    uint64_t bytes = entry->file_bytes;
    for (size_t i = 0; i < entry->use_count; i++) {
        struct ledger_pack *pack = pack_of(ledger, entry, i);
        if (is_dropped ? --pack->users == 0 : pack->users++ == 0)
            bytes += pack->bytes;
    }
    if (is_dropped) {
        ledger->needed_bytes -= bytes;
        ledger->unreadable_count -= entry->is_unreadable;
    } else {
        ledger->needed_bytes += bytes;
        ledger->unreadable_count += entry->is_unreadable;
    }
}

uint64_t ledger_reclaimable(const struct ledger *ledger) {
    return ledger->unreadable_count ? 0 : ledger->total_bytes - ledger->needed_bytes;
}
