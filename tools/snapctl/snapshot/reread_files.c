#include "tools/snapctl/snapshot/reread_files.h"

#include "tools/snapctl/base/output.h"
#include "tools/snapctl/snapshot/metadata.h"

static int add_blob(void *context, const struct blob *blob) {
    struct reread_files *files = context;
    TRY(array_reserve(&files->blobs, &files->capacity, files->count + 1, sizeof *files->blobs));
    files->blobs[files->count++] = *blob;
    return 0;
}

static int list_files(struct store *store, struct reread_files *files) {
    CLEANUP(snapshot_close_pointed) struct snapshot *snapshot = NULL;
    AUTO_JSON json_t *metadata = NULL;
    TRY(snapshot_open(store, files->id, &snapshot));
    TRY(metadata_load(snapshot, &metadata));
    return blobs_each(json_object_get(metadata, "files"), add_blob, files);
}

static int reread_last_dump(struct store *store, pid_t root, struct reread_files *files) {
    AUTO_FREE struct snapshot_info *infos = NULL;
    size_t count;
    TRY(store_list(store, NULL, NULL, &infos, &count));
    for (size_t i = 0; i < count; i++)
        if (infos[i].kind == SNAPSHOT_PROCESS && infos[i].pid == (uint32_t)root)
            COPY_TEXT(files->id, infos[i].id);
    TRY(list_files(store, files));
    if (!files->count)
        return 0;
    struct store_writer_options options = {.reread = true, .follows = files->id};
    struct store_writer *writer;
    TRY(store_writer_new(store, &options, &writer));
    int result = store_writer_reread_blobs(writer, files->blobs, files->count);
    store_writer_free(writer);
    return result;
}

void reread_files(struct store *store, pid_t root, struct reread_files *files) {
    if (reread_last_dump(store, root, files) < 0)
        files->count = 0;
}
