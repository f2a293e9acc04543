#include "common/store/repair.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>

#include "common/base/failure.h"
#include "common/store/import.h"
#include "common/store/manifest.h"
#include "common/store/pack_refs.h"

struct healing {
    struct encoder encoder;
    _Alignas(CODED_ALIGNMENT) char raw[CHUNK_SIZE];
    const struct store *store;
    struct pack_refs pack_refs;
    const struct pack *patient;
    struct index wounds; /* the patient's bad chunks; `used` once they are repaired */
    size_t open_count;
    int fd; /* the patient, for writing; negative until that is needed */
    int healed_count;
};

static void healing_free(struct healing **healing) {
    if (!*healing)
        return;
    encoder_free(&(*healing)->encoder);
    pack_refs_free(&(*healing)->pack_refs);
    index_free(&(*healing)->wounds);
    (void)file_close(&(*healing)->fd);
    free(*healing);
}

static struct location location_of(const struct pack_entry *entry) {
    return (struct location){.hash = entry->hash,
                             .offset = entry->offset,
                             .size = entry->raw_size,
                             .codec = (uint8_t)entry->codec,
                             .coded_size = (uint16_t)entry->stored_size};
}

static int find_wounds(struct healing *healing) {
    const struct pack *patient = healing->patient;
    index_free(&healing->wounds);
    healing->wounds = (struct index){0};
    for (size_t i = 0; i < patient->count; i++) {
        struct location location = location_of(&patient->entries[i]);
        int result = pack_read_chunk(patient, &location, healing->raw);
        if (result != -OUTCOME_DAMAGED) {
            TRY(result);
            continue;
        }
        TRY(index_reserve(&healing->wounds, 1));
        index_add(&healing->wounds, &location);
    }
    healing->open_count = healing->wounds.count;
    return 0;
}

static int fail_to_write(const struct healing *healing, int error) {
    return fail_errno(error, "cannot repair the pack %s/packs/%s", healing->store->path,
                      file_name(healing->patient->id, PACK_SUFFIX).text);
}

/* By now its name may be another file's, and we may be root. Returns 0 or an errno. */
static int open_for_writing(struct healing *healing) {
    const struct pack *patient = healing->patient;
    int fd = file_open(healing->store->packs, file_name(patient->id, PACK_SUFFIX).text, O_WRONLY);
    if (fd < 0)
        return -fd;
    struct stat examined, opened;
    if (fstat(patient->fd, &examined) < 0 || fstat(fd, &opened) < 0 ||
        examined.st_dev != opened.st_dev || examined.st_ino != opened.st_ino) {
        (void)file_close(&fd);
        return ESTALE;
    }
    healing->fd = fd;
    return 0;
}

/* The raw bytes are at hand. They must take the form, and the room, that the pack's table gives. */
static int close_wound(struct healing *healing, struct location *wound) {
    struct packed chunk = {healing->raw, wound->size, wound->codec};
    if (wound->codec) {
        chunk.size = (uint32_t)codec_encode(&healing->encoder, wound->codec, healing->raw);
        chunk.bytes = healing->encoder.coded;
    }
    int is_right = packed_is_chunk(&chunk, &(struct blob){wound->size, wound->hash});
    if (is_right != 1 || chunk.size != location_stored_size(wound))
        return MIN(is_right, 0);

    int error = healing->fd < 0 ? open_for_writing(healing) : 0;
    if (!error)
        error = file_write(healing->fd, chunk.bytes, chunk.size, wound->offset);
    if (error)
        return fail_to_write(healing, error);
    wound->used = true;
    healing->open_count--;
    healing->healed_count++;
    return 0;
}

static int draw_on(struct healing *healing, const struct pack_ref *ref) {
    AUTO_PACK struct pack donor = PACK_CLOSED;
    int result = pack_load(&donor, healing->store, ref);
    if (result < 0)
        return result == -OUTCOME_RETRY ? result : 0;
    for (size_t i = 0; i < donor.count; i++) {
        struct location copy = location_of(&donor.entries[i]);
        struct location *wound = index_find(&healing->wounds, copy.hash);
        if (wound && !wound->used && pack_read_chunk(&donor, &copy, healing->raw) == 0)
            TRY(close_wound(healing, wound));
    }
    return 0;
}

/* The pack stays in doubt, until a writer has rehashed all of it. */
static int repair_pack(struct healing *healing, const struct pack_ref *ref) {
    AUTO_PACK struct pack patient = PACK_CLOSED;
    int result = pack_load(&patient, healing->store, ref);
    if (result < 0 || !patient.touched)
        return result == -OUTCOME_RETRY ? result : 0;
    healing->patient = &patient;
    result = find_wounds(healing);
    for (size_t i = 0; result == 0 && healing->open_count && i < healing->pack_refs.count; i++)
        if (healing->pack_refs.records[i].ref.id != ref->id)
            result = draw_on(healing, &healing->pack_refs.records[i].ref);
    int error = healing->fd < 0 ? 0 : file_sync(healing->fd);
    (void)file_close(&healing->fd);
    if (error)
        result = fail_to_write(healing, error);
    healing->patient = NULL;
    return result;
}

int store_repair(struct store *store, const char *id) {
    AUTO_FILE int fd = -1;
    AUTO_MANIFEST struct manifest manifest = {0};
    TRY(manifest_open(store, id, O_RDONLY, &fd));
    TRY(manifest_read(fd, id, &manifest));
    CLEANUP(healing_free) struct healing *healing = calloc(1, sizeof *healing);
    if (!healing)
        return fail_memory();
    healing->store = store;
    healing->fd = -1;
    TRY(pack_refs_read(&healing->pack_refs, store, NULL));
    for (size_t i = 0; i < manifest.pack_count; i++)
        TRY(repair_pack(healing, &manifest.packs[i]));
    return healing->healed_count;
}
