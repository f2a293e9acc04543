#include "common/store/repair.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>

#include "common/base/failure.h"
#include "common/store/import.h"
#include "common/store/manifest.h"
#include "common/store/pack_refs.h"

struct repair {
    struct encoder encoder;
    _Alignas(CODED_ALIGNMENT) char raw[CHUNK_SIZE];
    const struct store *store;
    struct pack_refs pack_refs;
    const struct pack *damaged;
    struct index bad_chunks; /* `used` once they are repaired */
    size_t unrepaired_count;
    int fd; /* the damaged pack, for writing; negative until that is needed */
    int repaired_count;
};

static void repair_free(struct repair **repair) {
    if (!*repair)
        return;
    encoder_free(&(*repair)->encoder);
    pack_refs_free(&(*repair)->pack_refs);
    index_free(&(*repair)->bad_chunks);
    (void)file_close(&(*repair)->fd);
    free(*repair);
}

static int find_bad_chunks(struct repair *repair) {
    const struct pack *damaged = repair->damaged;
    index_free(&repair->bad_chunks);
    repair->bad_chunks = (struct index){0};
    for (size_t i = 0; i < damaged->count; i++) {
        struct location location = pack_location(&damaged->entries[i], 0);
        int result = pack_read_chunk(damaged, &location, repair->raw);
        if (result != -OUTCOME_DAMAGED) {
            TRY(result);
            continue;
        }
        TRY(index_reserve(&repair->bad_chunks, 1));
        index_add(&repair->bad_chunks, &location);
    }
    repair->unrepaired_count = repair->bad_chunks.count;
    return 0;
}

static int fail_to_write(const struct repair *repair, int error) {
    return fail_errno(-error, "cannot repair the pack %s/packs/%s", repair->store->path,
                      file_name(repair->damaged->id, PACK_SUFFIX).text);
}

/* By now its name may be another file's, and we may be root. Returns 0 or a negative errno. */
static int open_for_writing(struct repair *repair) {
    const struct pack *damaged = repair->damaged;
    int fd = file_open(repair->store->packs, file_name(damaged->id, PACK_SUFFIX).text, O_WRONLY);
    TRY(fd);
    struct stat examined, opened;
    if (fstat(damaged->fd, &examined) < 0 || fstat(fd, &opened) < 0 ||
        examined.st_dev != opened.st_dev || examined.st_ino != opened.st_ino) {
        (void)file_close(&fd);
        return -ESTALE;
    }
    repair->fd = fd;
    return 0;
}

/* The raw bytes are at hand. They must take the form, and the size, that the pack's table gives. */
static int rewrite_chunk(struct repair *repair, struct location *bad) {
    struct packed chunk = {repair->raw, bad->size, bad->codec};
    if (bad->codec) {
        chunk.size = (uint32_t)codec_encode(&repair->encoder, bad->codec, repair->raw);
        chunk.bytes = repair->encoder.coded;
    }
    int is_right = packed_is_chunk(&chunk, &(struct blob){bad->size, bad->hash});
    if (is_right != 1 || chunk.size != location_stored_size(bad))
        return MIN(is_right, 0);

    int error = repair->fd < 0 ? open_for_writing(repair) : 0;
    if (!error)
        error = file_write(repair->fd, chunk.bytes, chunk.size, bad->offset);
    if (error)
        return fail_to_write(repair, error);
    bad->used = true;
    repair->unrepaired_count--;
    repair->repaired_count++;
    return 0;
}

static int repair_from(struct repair *repair, const struct pack_ref *ref) {
    AUTO_PACK struct pack source = PACK_CLOSED;
    int result = pack_load(&source, repair->store, ref);
    if (result < 0)
        return result == -OUTCOME_RETRY ? result : 0;
    for (size_t i = 0; i < source.count; i++) {
        struct location copy = pack_location(&source.entries[i], 0);
        struct location *bad = index_find(&repair->bad_chunks, copy.hash);
        if (bad && !bad->used && pack_read_chunk(&source, &copy, repair->raw) == 0)
            TRY(rewrite_chunk(repair, bad));
    }
    return 0;
}

/* The pack stays suspect until a writer has rehashed all of it. */
static int repair_pack(struct repair *repair, const struct pack_ref *ref) {
    AUTO_PACK struct pack damaged = PACK_CLOSED;
    int result = pack_load(&damaged, repair->store, ref);
    if (result < 0 || !damaged.touched)
        return result == -OUTCOME_RETRY ? result : 0;
    repair->damaged = &damaged;
    result = find_bad_chunks(repair);
    for (size_t i = 0; result == 0 && repair->unrepaired_count && i < repair->pack_refs.count; i++)
        if (repair->pack_refs.records[i].ref.id != ref->id)
            result = repair_from(repair, &repair->pack_refs.records[i].ref);
    int error = repair->fd < 0 ? 0 : file_sync(repair->fd);
    (void)file_close(&repair->fd);
    if (error)
        result = fail_to_write(repair, error);
    repair->damaged = NULL;
    return result;
}

int store_repair(struct store *store, const char *id) {
    AUTO_FILE int fd = -1;
    AUTO_MANIFEST struct manifest manifest = {0};
    TRY(manifest_open(store, id, O_RDONLY, &fd));
    TRY(manifest_read(fd, id, &manifest));
    CLEANUP(repair_free) struct repair *repair = calloc(1, sizeof *repair);
    if (!repair)
        return fail_memory();
    repair->store = store;
    repair->fd = -1;
    TRY(pack_refs_read(&repair->pack_refs, store, NULL));
    for (size_t i = 0; i < manifest.pack_count; i++)
        TRY(repair_pack(repair, &manifest.packs[i]));
    return repair->repaired_count;
}
