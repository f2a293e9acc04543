/* Lets a writer's caller get the rereading done early, or vouch for what it has read itself. */
#include <fcntl.h>

#include "common/base/failure.h"
#include "common/store/blob.h"
#include "common/store/writer_internal.h"

struct hash_list {
    struct hash *items;
    size_t count, capacity;
};

static void hash_list_free(struct hash_list *list) {
    free(list->items);
}

/* What the store cannot list is passed over: it is stored again, or checked when it is used. So are
 * zeros, a piece at a time, which keeps the list short. */
static int add_level(struct hash_list *list, struct dedup *dedup, const struct blob *level) {
    const size_t total = chunk_count(level->size), most = CHUNK_SIZE / sizeof *list->items;
    for (size_t first = 0; first < total; first += most) {
        size_t count = MIN(most, total - first);
        TRY(array_reserve(&list->items, &list->capacity, list->count + count, sizeof *list->items));
        struct hash *piece = list->items + list->count;
        int result =
            blob_hashes(&(struct chunk_source){dedup_read, dedup}, level, first, count, piece);
        if (result < 0)
            return result == -OUTCOME_RETRY ? result : 0;
        for (size_t i = 0; i < count; i++)
            if (!hash_is_of_zeros(piece[i]))
                list->items[list->count++] = piece[i];
    }
    return 0;
}

static int list_chunks(struct hash_list *list, struct dedup *dedup, const struct blob *blobs,
                       size_t count) {
    for (size_t i = 0; i < count; i++) {
        struct blob level = blobs[i];
        for (; level.size > CHUNK_SIZE; level = blob_list(&level))
            TRY(add_level(list, dedup, &level));
        TRY(add_level(list, dedup, &level));
    }
    return 0;
}

bool store_writer_is_first(const struct store_writer *writer) {
    return !writer->newest_ns;
}

int store_writer_reread(struct store_writer *writer, const struct hash *hashes, size_t count) {
    return dedup_reread(writer->dedup, hashes, count);
}

int store_writer_reread_blobs(struct store_writer *writer, const struct blob *blobs, size_t count) {
    CLEANUP(hash_list_free) struct hash_list list = {0};
    TRY(list_chunks(&list, writer->dedup, blobs, count));
    return dedup_reread(writer->dedup, list.items, list.count);
}

int store_writer_trust(struct store_writer *writer, const char *id, const struct blob *blobs,
                       size_t count) {
    AUTO_FILE int fd = -1;
    AUTO_MANIFEST struct manifest manifest = {0};
    if (manifest_open(writer->store, id, O_RDONLY, &fd) < 0 || manifest_read(fd, id, &manifest) < 0)
        return 0;
    CLEANUP(hash_list_free) struct hash_list list = {0};
    TRY(list_chunks(&list, writer->dedup, blobs, count));
    TRY(dedup_trust(writer->dedup, &manifest, list.items, list.count));
    return 1;
}
