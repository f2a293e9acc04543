/* Lists a snapshot: packs first, then their folder, then the snapshot file, by rename. */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#include "common/base/failure.h"
#include "common/store/manifest.h"
#include "common/store/names.h"
#include "common/store/writer_internal.h"

#define SYNC_THREADS_MAX 16

/* Its own come first, so that a reader prefers the same copy of a chunk as the next writer. */
static int name_packs(const struct store_writer *writer, struct manifest *manifest) {
    size_t capacity = 0;
    TRY(array_reserve(&manifest->packs, &capacity, writer->pack_count, sizeof *manifest->packs));
    for (size_t i = 0; i < writer->pack_count; i++) {
        if (writer->packs[i].size == 0)
            return fail(OUTCOME_FAILED, "a pack of the snapshot was never completed");
        manifest->packs[manifest->pack_count++] = writer->packs[i];
    }
    TRY(dedup_check_delivered(writer->dedup));
    return dedup_list(writer->dedup, &manifest->packs, &manifest->pack_count, &capacity);
}

struct syncing {
    struct store_writer *writer;
    const struct manifest *manifest;
};

static int sync_pack(void *context, size_t number) {
    const struct syncing *job = context;
    AUTO_PACK struct pack pack = PACK_CLOSED;
    TRY(pack_open(&pack, job->writer->store, job->manifest->packs[number].id));
    int error = file_sync(pack.fd);
    if (!error)
        return 0;
    /* Linux reports lost writes once, and keeps the pages: have the next writer read the disk. */
    (void)posix_fadvise(pack.fd, 0, 0, POSIX_FADV_DONTNEED);
    pack_mark_suspect(&pack);
    return store_writer_fail(job->writer, error);
}

static int sync_packs(struct store_writer *writer, const struct manifest *manifest) {
    TRY(run_each(manifest->pack_count, (unsigned)MIN(manifest->pack_count, SYNC_THREADS_MAX),
                 sync_pack, &(struct syncing){writer, manifest}));
    int error = file_sync(writer->store->packs);
    if (!error && !writer->path_is_synced)
        error = store_sync_path(writer->store);
    return error ? store_writer_fail(writer, error) : 0;
}

/* Returns 0 or a negative errno, as does list_snapshot(). */
static int fill_file(const struct manifest *manifest, int *fd) {
    TRY(manifest_write(manifest, *fd));
    if (manifest->durable)
        TRY(file_sync(*fd));
    return file_close(fd);
}

static uint64_t added_bytes(const struct store_writer *writer) {
    uint64_t bytes = writer->credited_bytes;
    for (size_t i = 0; i < writer->pack_count; i++)
        bytes += writer->packs[i].size;
    return bytes;
}

static int list_snapshot(struct store_writer *writer, struct manifest *manifest) {
    int folder = writer->store->snapshots;
    uint64_t id;
    AUTO_FILE int fd = file_create(folder, PART_SUFFIX, &id);
    TRY(fd);
    struct file_name part = file_name(id, PART_SUFFIX);
    if (writer->imports)
        (void)file_name_parse(manifest->info.id, "", &id);
    struct file_name final = file_name(id, SNAPSHOT_SUFFIX);
    memcpy(manifest->info.id, file_name(id, "").text, SNAPSHOT_ID_SIZE);
    if (!writer->rewrites)
        manifest->info.stored_bytes = added_bytes(writer) + manifest_size(manifest);
    int error = fill_file(manifest, &fd);
    if (!error && renameat(folder, part.text, folder, final.text) < 0)
        error = -errno;
    writer->listed = !error;
    if (!error && manifest->durable)
        error = file_sync(folder);
    if (error && !(writer->listed && writer->rewrites))
        (void)unlinkat(folder, writer->listed ? final.text : part.text, 0);
    return error;
}

void store_writer_credit(struct store_writer *writer, uint64_t bytes) {
    writer->credited_bytes += bytes;
}

int store_writer_publish(struct store_writer *writer, struct snapshot_info *info) {
    if (writer->listed)
        return fail(OUTCOME_FAILED, "the snapshot has already been published");
    if (info->kind != SNAPSHOT_GPU && info->kind != SNAPSHOT_PROCESS)
        return fail(OUTCOME_FAILED, "a snapshot cannot be of kind %u", info->kind);
    /* Chunks that have lasted get packs of their own, which then last too. */
    TRY(pack_writer_finish_idle(writer));
    TRY(dedup_tidy(writer));
    TRY(pack_writer_finish_idle(writer));

    AUTO_MANIFEST struct manifest manifest = {
        *info,           writer->durable,   current_boot(),
        writer->lineage, writer->transient, .keep = writer->keep};
    COPY_TEXT(manifest.seal, writer->seal);
    TRY(name_packs(writer, &manifest));
    if (writer->durable)
        TRY(sync_packs(writer, &manifest));

    /* A clock that was set back must not change which snapshot is the latest, nor keep the tag with
     * the one that was named. */
    uint64_t now_ns = realtime_ns();
    struct name name;
    (void)name_read(writer->store, info->tag, &name);
    if (!writer->imports)
        manifest.info.created_ns = MAX(now_ns, MAX(writer->newest_ns, name.set_ns) + 1);
    AUTO_LOCKED_FILE int replaced = -1;
    if (writer->rewrites)
        TRY(manifest_lock(writer->store, info->id, LOCK_EX, &replaced));
    struct disk_index *disk_index = dedup_disk_index(writer->dedup);
    bool was_current = disk_index_is_current(disk_index);
    int error = list_snapshot(writer, &manifest);
    if (error)
        return store_writer_fail(writer, error);
    disk_index_add(disk_index, &manifest, writer->pack_count, was_current);
    *info = manifest.info;
    return 0;
}
