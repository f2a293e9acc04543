/* Lists a snapshot: packs first, then their folder, then the snapshot file, by rename. */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "common/base/failure.h"
#include "common/store/manifest.h"
#include "common/store/writer_internal.h"

#define SYNC_THREADS_MAX 16

static int write_moved(void *packs, struct hash hash, const struct packed *chunk) {
    return pack_writer_put(packs, hash, chunk);
}

static int tidy(struct store_writer *writer) {
    CLEANUP(pack_writer_release) struct pack_writer *packs = NULL;
    TRY(pack_writer_acquire(writer, &packs));
    return dedup_tidy(writer->dedup, write_moved, packs);
}

/* Its own come first, so that a reader prefers the same copy of a chunk as the next writer. */
static int name_packs(const struct store_writer *writer, struct manifest *manifest) {
    size_t capacity = 0;
    TRY(array_reserve(&manifest->packs, &capacity, writer->pack_count, sizeof *manifest->packs));
    for (size_t i = 0; i < writer->pack_count; i++) {
        if (writer->packs[i].size == 0)
            return fail(OUTCOME_FAILED, "a pack of the snapshot was never completed");
        manifest->packs[manifest->pack_count++] = writer->packs[i];
        manifest->info.stored_bytes += writer->packs[i].size;
    }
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

/* Returns 0 or a negative errno, as does the next. */
static int fill_file(struct manifest *manifest, uint64_t id, int *fd) {
    memcpy(manifest->info.id, file_name(id, "").text, SNAPSHOT_ID_SIZE);
    manifest->info.stored_bytes += manifest_size(manifest);
    TRY(manifest_write(manifest, *fd));
    if (manifest->durable)
        TRY(file_sync(*fd));
    return file_close(fd);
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
    int error = fill_file(manifest, id, &fd);
    if (!error && renameat(folder, part.text, folder, final.text) < 0)
        error = -errno;
    writer->listed = !error;
    if (!error && manifest->durable)
        error = file_sync(folder);
    if (error)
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
    TRY(tidy(writer));
    TRY(pack_writer_finish_idle(writer));

    AUTO_MANIFEST struct manifest manifest = {*info, writer->durable, .boot = current_boot()};
    manifest.info.stored_bytes = writer->credited_bytes;
    TRY(name_packs(writer, &manifest));
    if (writer->durable)
        TRY(sync_packs(writer, &manifest));

    /* A clock that was set back must not change which snapshot is the latest. */
    uint64_t now_ns = realtime_ns();
    if (!writer->imports)
        manifest.info.created_ns = MAX(now_ns, writer->newest_ns + 1);
    struct disk_index *disk_index = dedup_disk_index(writer->dedup);
    bool was_current = disk_index_is_current(disk_index);
    int error = list_snapshot(writer, &manifest);
    if (error)
        return store_writer_fail(writer, error);
    disk_index_add(disk_index, &manifest, writer->pack_count, was_current);
    *info = manifest.info;
    return 0;
}
