/* Makes a crowded store, and times a large writer in it. crowded_store.py runs this. */
#include <err.h>
#include <fcntl.h>
#include <sys/resource.h>

#include "common/base/failure.h"
#include "common/store/manifest.h"
#include "common/store/writer.h"

#define PACK_CHUNKS 1600
#define JOB_SNAPSHOTS 8 /* each names the packs of those before it in its job */
#define LARGE_CHUNKS 250000
#define LARGE_PACKS howmany(LARGE_CHUNKS, PACK_CHUNKS)

static struct hash nth_hash(uint64_t number) {
    return hash_of(&number, sizeof number);
}

/* The table is real, and the chunks are a hole. */
static int make_pack(const struct store *store, uint64_t number, struct pack_ref *ret_ref) {
    static struct pack_entry entries[PACK_CHUNKS];
    for (uint32_t i = 0; i < PACK_CHUNKS; i++)
        entries[i] = (struct pack_entry){nth_hash(number * PACK_CHUNKS + i),
                                         i * (uint32_t)CHUNK_SIZE, CHUNK_SIZE, CHUNK_SIZE, 0};
    uint64_t id;
    AUTO_FILE int fd = file_create(store->packs, PACK_SUFFIX, &id);
    int error =
        fd < 0 ? fd : pack_seal(fd, id, PACK_CHUNKS * CHUNK_SIZE, entries, PACK_CHUNKS, ret_ref);
    return error ? fail_errno(-error, "cannot write a pack") : 0;
}

static struct file_name nth_id(uint64_t number, const char *suffix) {
    return file_name(nth_hash(number).low, suffix);
}

static int make_snapshot(const struct store *store, uint64_t number, struct pack_ref *packs) {
    size_t first = number == LARGE_PACKS - 1 ? 0 : number - number % JOB_SNAPSHOTS;
    struct manifest manifest = {.info = {.created_ns = realtime_ns(),
                                         .kind = SNAPSHOT_GPU,
                                         .stored_bytes = packs[number].size,
                                         .command = "python train.py --config runs/large.yaml"},
                                .durable = true,
                                .packs = packs + first,
                                .pack_count = number + 1 - first};
    memcpy(manifest.info.id, nth_id(number, "").text, SNAPSHOT_ID_SIZE);
    AUTO_FILE int fd = file_open(store->snapshots, nth_id(number, SNAPSHOT_SUFFIX).text,
                                 O_WRONLY | O_CREAT | O_EXCL);
    int error = fd < 0 ? fd : manifest_write(&manifest, fd);
    return error ? fail_errno(-error, "cannot write a snapshot") : 0;
}

static int fill(const struct store *store, size_t count) {
    AUTO_FREE struct pack_ref *packs = calloc(count + 1, sizeof *packs);
    if (!packs)
        return fail_memory();
    for (size_t i = 0; i < count; i++) {
        TRY(make_pack(store, i, &packs[i]));
        TRY(make_snapshot(store, i, packs));
    }
    return 0;
}

/* Declares 16 GB: what its own last snapshot has, what another's has, or what is new. */
static int need(struct store *store, const char *whose) {
    static struct hash hashes[LARGE_CHUNKS];
    static bool missing[LARGE_CHUNKS];
    for (uint64_t i = 0; i < LARGE_CHUNKS; i++)
        hashes[i] = nth_hash(strcmp(whose, "new") == 0 ? ~i : i);
    struct file_name last = nth_id(LARGE_PACKS - 1, "");
    struct store_writer_options options = {.compress = CODEC_LZ4, /* which any disk may fit */
                                           .replaces = strcmp(whose, "own") ? NULL : last.text};
    struct store_writer *writer;
    uint64_t start_ns = monotonic_ns();
    TRY(store_writer_new(store, &options, &writer));
    uint64_t started_ns = monotonic_ns();
    int result = store_writer_need(writer, hashes, LARGE_CHUNKS, missing);
    uint64_t end_ns = monotonic_ns();
    store_writer_free(writer);

    size_t missing_count = 0;
    for (size_t i = 0; i < LARGE_CHUNKS; i++)
        missing_count += missing[i];
    struct rusage usage;
    (void)getrusage(RUSAGE_SELF, &usage);
    printf("{\"start_ms\": %.2f, \"need_ms\": %.2f, \"missing\": %zu, \"peak_mib\": %ld}\n",
           (double)(started_ns - start_ns) / NS_PER_MS, (double)(end_ns - started_ns) / NS_PER_MS,
           missing_count, usage.ru_maxrss / 1024);
    return result;
}

int main(int count, char **words) {
    bool fills = count == 4 && strcmp(words[1], "fill") == 0;
    if (!fills && (count != 4 || strcmp(words[1], "need") != 0))
        errx(2, "usage: crowded_store fill STORE SNAPSHOTS | need STORE own|other|new");
    CLEANUP(store_close_pointed) struct store *store = NULL;
    if (store_open(words[2], STORE_WRITE, &store) < 0 ||
        (fills ? fill(store, strtoul(words[3], NULL, 10)) : need(store, words[3])) < 0)
        errx(1, "%s", failure_text());
    return 0;
}
