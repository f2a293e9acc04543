#include "common/store/usage.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/failure.h"
#include "common/store/manifest.h"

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
    return fd >= 0 && file_lock(fd, LOCK_EX, 0) == -EWOULDBLOCK;
}

static int note_pack(void *context, const char *name) {
    struct usage *usage = context;
    uint64_t id;
    if (file_name_parse(name, DEAD_SUFFIX, &id))
        usage->total_bytes += size_of(usage->store->packs, name);
    if (!file_name_parse(name, PACK_SUFFIX, &id))
        return 0;
    TRY(index_reserve(&usage->by_id, 1));
    TRY(array_reserve(&usage->packs, &usage->pack_capacity, usage->pack_count + 1,
                      sizeof *usage->packs));
    uint64_t bytes = size_of(usage->store->packs, name);
    index_add(&usage->by_id,
              &(struct location){.hash = pack_key(id), .pack = (uint32_t)usage->pack_count});
    usage->packs[usage->pack_count++] = (struct usage_pack){.ref.id = id, .bytes = bytes};
    usage->total_bytes += bytes;
    return 0;
}

static int note_part(void *context, const char *name) {
    struct usage *usage = context;
    uint64_t id;
    if (file_name_parse(name, PART_SUFFIX, &id))
        usage->total_bytes += size_of(usage->store->snapshots, name);
    return 0;
}

static int note_use(struct usage *usage, struct usage_entry *entry, uint32_t number) {
    TRY(array_reserve(&usage->uses, &usage->use_capacity, usage->use_count + 1,
                      sizeof *usage->uses));
    usage->uses[usage->use_count++] = number;
    entry->use_count++;
    struct usage_pack *pack = &usage->packs[number];
    pack->namers++;
    if (entry->is_pinned && !pack->is_pinned) {
        pack->is_pinned = true;
        usage->pinned_bytes += pack->bytes;
    }
    return 0;
}

/* Without a lineage, a pid that is another process's by now only makes us keep more. */
static bool is_running(const struct store *store, const struct manifest *manifest) {
    pid_t pid = (pid_t)manifest->info.pid;
    if (lineage_is_known(&manifest->lineage))
        return lineage_is_locked(&manifest->lineage, store, false);
    return pid > 0 && (kill(pid, 0) == 0 || errno == EPERM);
}

static int note_readable(struct usage *usage, struct usage_entry *entry,
                         const struct manifest *manifest) {
    entry->info = manifest->info;
    entry->lineage = manifest->lineage;
    entry->is_running = is_running(usage->store, manifest);
    entry->is_stray = manifest_is_stray(usage->store, manifest);
    for (size_t i = 0; i < manifest->pack_count; i++) {
        const struct location *found = index_find(&usage->by_id, pack_key(manifest->packs[i].id));
        entry->lacks_data |= !found || usage->packs[found->pack].bytes != manifest->packs[i].size;
        if (!found)
            continue;
        usage->packs[found->pack].ref = manifest->packs[i];
        TRY(note_use(usage, entry, found->pack));
    }
    return 0;
}

static int note_unreadable(struct usage *usage, struct usage_entry *entry, const char *id) {
    uint64_t written_ns = manifest_written_ns(usage->store, id);
    for (uint32_t i = 0; i < usage->pack_count; i++)
        if (pack_begun_ns(usage->store, usage->packs[i].ref.id) <= written_ns)
            TRY(note_use(usage, entry, i));
    return 0;
}

static int note_snapshot(void *context, const char *id, int result,
                         const struct manifest *manifest) {
    struct usage *usage = context;
    /* A listing may show one that is being repacked twice, and it must not displace itself. */
    TRY(index_reserve(&usage->snapshots_seen, 1));
    index_add(&usage->snapshots_seen, &(struct location){.hash = hash_of(id, strlen(id))});
    if (usage->snapshots_seen.count == usage->count)
        return 0;
    TRY(array_reserve(&usage->entries, &usage->capacity, usage->count + 1, sizeof *usage->entries));
    struct file_name name = file_name(strtoull(id, NULL, 16), SNAPSHOT_SUFFIX);
    struct stat status = {0};
    (void)fstatat(usage->store->snapshots, name.text, &status, AT_SYMLINK_NOFOLLOW);

    struct usage_entry *entry = &usage->entries[usage->count++];
    *entry = (struct usage_entry){.is_unreadable = result < 0,
                                  .is_newer = result == -OUTCOME_REFUSED,
                                  .is_pinned = is_locked(usage->store->snapshots, name.text),
                                  .is_dropped = true,
                                  .file_bytes = (uint64_t)status.st_size,
                                  .device = status.st_dev,
                                  .inode = status.st_ino,
                                  .first_use = usage->use_count};
    TRY(result < 0 ? note_unreadable(usage, entry, id) : note_readable(usage, entry, manifest));
    COPY_TEXT(entry->info.id, id);
    usage->total_bytes += entry->file_bytes;
    usage->pinned_bytes += entry->is_pinned ? entry->file_bytes : 0;
    usage_set_dropped(usage, entry, false);
    return 0;
}

int usage_read(struct usage *usage, const struct store *store) {
    usage->store = store;
    usage->is_being_written = store->root >= 0 && is_locked(store->root, MARKER_NAME);
    usage->lacks_marker = store->packs >= 0 && faccessat(store->root, MARKER_NAME, F_OK, 0) < 0;
    TRY(folder_each(store->packs, note_pack, usage));
    TRY(folder_each(store->snapshots, note_part, usage));
    TRY(manifest_each(store, note_snapshot, usage));
    AUTO_NAMES struct names names = {0};
    TRY(names_read(store, &names));
    for (size_t i = 0; i < usage->count; i++)
        usage->entries[i].naming = naming_of(&names, &usage->entries[i].info);
    if (usage->count)
        qsort(usage->entries, usage->count, sizeof *usage->entries, snapshot_compare_age);
    return 0;
}

void usage_free(struct usage *usage) {
    free(usage->entries);
    free(usage->packs);
    free(usage->uses);
    index_free(&usage->by_id);
    index_free(&usage->snapshots_seen);
}

static uint64_t sum(const struct usage *usage, const struct usage_entry *entry, size_t users_max) {
    uint64_t bytes = entry->file_bytes;
    for (size_t i = 0; i < entry->use_count; i++)
        if (usage_pack_of(usage, entry, i)->users <= users_max)
            bytes += usage_pack_of(usage, entry, i)->bytes;
    return bytes;
}

uint64_t usage_bytes(const struct usage *usage, const struct usage_entry *entry) {
    return sum(usage, entry, SIZE_MAX);
}

uint64_t usage_bytes_alone(const struct usage *usage, const struct usage_entry *entry) {
    return sum(usage, entry, !entry->is_dropped);
}

void usage_set_dropped(struct usage *usage, struct usage_entry *entry, bool is_dropped) {
    if (entry->is_dropped == is_dropped)
        return;
    entry->is_dropped = is_dropped;
    uint64_t bytes = entry->file_bytes;
    for (size_t i = 0; i < entry->use_count; i++) {
        struct usage_pack *pack = usage_pack_of(usage, entry, i);
        if (is_dropped ? --pack->users == 0 : pack->users++ == 0)
            bytes += pack->bytes;
    }
    if (is_dropped)
        usage->needed_bytes -= bytes;
    else
        usage->needed_bytes += bytes;
}

uint64_t usage_reclaimable(const struct usage *usage) {
    return usage->total_bytes - usage->needed_bytes;
}
