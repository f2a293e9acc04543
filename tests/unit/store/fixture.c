#include "tests/unit/store/fixture.h"

#include <fcntl.h>
#include <ftw.h>
#include <glob.h>

#include "common/store/open.h"

#define NOBODY 65534

struct store *store;
static char folder[] = "/tmp/gpusnap-store-XXXXXX";

void expect_outcome(int result, enum outcome outcome, const char *words, const char *call,
                    int line) {
    /* Criterion reports even the assertions that hold, which is slow in a loop. */
    if (result != -(int)outcome || !strstr(failure_text(), words))
        cr_assert_fail("line %d: %s gave %d: %s", line, call, result, failure_text());
}

void set_up(void) {
    cr_assert(mkdtemp(folder) && chdir(folder) == 0);
    OK(store_open(STORE, STORE_WRITE, &store));
    faults.writes = 0;
}

void crowd(void) {
    store->crowd_snapshots = 0;
}

static int remove_one(const char *path, const struct stat *status, int type, struct FTW *walk) {
    (void)status;
    (void)type;
    (void)walk;
    return remove(path);
}

void remove_tree(const char *path) {
    cr_assert_eq(nftw(path, remove_one, 8, FTW_DEPTH | FTW_PHYS), 0);
}

void tear_down(void) {
    store_close(store);
    cr_assert_eq(seteuid(getuid()), 0);
    remove_tree(folder);
}

void drop_privilege(void) {
    if (geteuid() != 0)
        return;
    store_close(TAKE(store));
    remove_tree(STORE);
    if (chown(".", NOBODY, NOBODY) < 0 || seteuid(NOBODY) < 0)
        cr_skip_test("there is no other user to become");
    OK(store_open(STORE, STORE_WRITE, &store));
}

uint64_t next_random(uint64_t *state) {
    ++*state;
    return hash_of(state, sizeof *state).low;
}

static void fill(uint64_t seed, uint64_t *words, size_t size) {
    uint64_t word = seed ? next_random(&seed) | 1 : 0;
    for (size_t i = 0; i * sizeof word < size; i++)
        words[i] = word *= 0x5851f42d4c957f2d;
}

void *bytes_of(uint64_t seed, size_t size) {
    uint64_t *words = malloc(size + sizeof *words);
    if (!words)
        abort();
    fill(seed, words, size);
    return words;
}

struct memory memory_of(uint64_t first_seed, size_t count) {
    struct memory memory = {.count = count};
    for (size_t i = 0; i < count; i++)
        memory.seeds[i] = first_seed + i;
    return memory;
}

static char *contents(const struct memory *memory) {
    char *bytes = bytes_of(0, memory->count * CHUNK_SIZE);
    for (size_t i = 0; i < memory->count; i++)
        fill(memory->seeds[i], (void *)(bytes + i * CHUNK_SIZE), CHUNK_SIZE);
    return bytes;
}

struct store_writer *begin(struct store_writer_options options) {
    struct store_writer *writer = NULL;
    OK(store_writer_new(store, &options, &writer));
    return writer;
}

int add_raw(struct pack_writer *packs, const struct hash *hashes, size_t count, char *bytes) {
    AUTO_FREE struct packed *chunks = calloc(count + 1, sizeof *chunks);
    for (size_t i = 0; i < count; i++)
        chunks[i] = (struct packed){bytes + i * CHUNK_SIZE, CHUNK_SIZE, CODEC_NONE};
    return pack_writer_add(packs, hashes, chunks, count);
}

static int write_memory(struct store_writer *writer, const struct memory *memory,
                        struct snapshot_info *info) {
    AUTO_FREE char *bytes = contents(memory);
    struct hash hashes[MEMORY_CHUNKS_MAX];
    bool missing[MEMORY_CHUNKS_MAX];
    for (size_t i = 0; i < memory->count; i++)
        hashes[i] = hash_of(bytes + i * CHUNK_SIZE, CHUNK_SIZE);
    TRY(store_writer_need(writer, hashes, memory->count, missing));

    struct pack_writer *packs;
    TRY(pack_writer_new(writer, &packs));
    for (size_t i = 0, run; i < memory->count; i += run + 1) {
        for (run = 0; i + run < memory->count && missing[i + run];)
            run++;
        info->changed_bytes += run * CHUNK_SIZE;
        (void)add_raw(packs, hashes + i, run, bytes + i * CHUNK_SIZE); /* errors stick */
    }
    TRY(pack_writer_finish(packs));
    return store_writer_add_hashes(writer, hashes, memory->count, &info->log);
}

int add_memory(struct store_writer *writer, const struct memory *memory, struct blob *ret_blob) {
    struct snapshot_info info = {0};
    TRY(write_memory(writer, memory, &info));
    *ret_blob = info.log;
    return 0;
}

struct snapshot_info finish(struct store_writer *writer, struct blob log) {
    struct snapshot_info info = {.kind = SNAPSHOT_GPU, .log = log};
    OK(store_writer_publish(writer, &info));
    store_writer_free(writer);
    return info;
}

int try_save(const struct memory *memory, struct store_writer_options options,
             struct snapshot_info *info) {
    struct store_writer *writer;
    TRY(store_writer_new(store, &options, &writer));
    info->kind = SNAPSHOT_GPU;
    int result = write_memory(writer, memory, info);
    if (result == 0)
        result = store_writer_publish(writer, info);
    store_writer_free(writer);
    return result;
}

struct snapshot_info save_with(const struct memory *memory, struct store_writer_options options) {
    struct snapshot_info info = {0};
    OK(try_save(memory, options, &info));
    return info;
}

struct snapshot_info save(const struct memory *memory) {
    return save_with(memory, (struct store_writer_options){0});
}

void replace(const struct memory *memory, struct snapshot_info *info) {
    struct snapshot_info next =
        save_with(memory, (struct store_writer_options){.replaces = info->id});
    OK(store_forget(store, info->id));
    OK(store_gc(store));
    *info = next;
}

struct snapshot *open_snapshot(const struct snapshot_info *info) {
    struct snapshot *snapshot = NULL;
    OK(snapshot_open(store, info->id, &snapshot));
    return snapshot;
}

void expect_blob(struct snapshot *snapshot, const struct blob *blob, const void *bytes,
                 size_t size) {
    AUTO_FREE char *loaded = NULL;
    OK(snapshot_load(snapshot, blob, (void **)&loaded));
    if (!loaded || blob->size != size || memcmp(loaded, bytes, size) != 0 || loaded[size])
        cr_assert_fail("a blob of %zu bytes came back wrong", size);
}

void expect_memory(struct snapshot *snapshot, const struct memory *memory) {
    const struct blob *blob = &snapshot_info(snapshot)->log;
    size_t size = memory->count * CHUNK_SIZE;
    AUTO_FREE char *bytes = contents(memory);
    expect_blob(snapshot, blob, bytes, size);

    AUTO_FREE char *unchecked = bytes_of(1, size);
    struct hash hashes[MEMORY_CHUNKS_MAX];
    OK(snapshot_hashes(snapshot, blob, hashes));
    OK(snapshot_read_unchecked(snapshot, hashes, memory->count, unchecked, NULL));
    cr_assert_eq(memcmp(unchecked, bytes, size), 0);
}

void expect_saved(const struct snapshot_info *info, const struct memory *memory) {
    AUTO_SNAPSHOT struct snapshot *snapshot = open_snapshot(info);
    expect_memory(snapshot, memory);
}

struct path snapshot_path(const struct snapshot_info *info) {
    struct path path;
    (void)snprintf(path.text, sizeof path.text, STORE "/snapshots/%s.snapshot", info->id);
    return path;
}

static struct on_disk survey(const char *pattern, struct path *ret_largest) {
    glob_t found = {0};
    (void)glob(pattern, 0, NULL, &found);
    struct on_disk total = {.files = found.gl_pathc};
    off_t largest = -1;
    for (size_t i = 0; i < found.gl_pathc; i++) {
        struct stat status;
        OK(stat(found.gl_pathv[i], &status));
        total.bytes += (uint64_t)status.st_size;
        if (status.st_size > largest)
            (void)snprintf(ret_largest->text, sizeof ret_largest->text, "%s", found.gl_pathv[i]);
        largest = MAX(largest, status.st_size);
    }
    globfree(&found);
    return total;
}

struct path largest_pack(void) {
    struct path path = {0};
    cr_assert_gt(survey(STORE "/packs/*", &path).files, 0);
    return path;
}

struct on_disk on_disk(void) {
    return survey(STORE "/*/*", &(struct path){0});
}

size_t listed_count(void) {
    AUTO_FREE struct snapshot_info *infos = NULL;
    size_t count = 0;
    OK(store_list(store, NULL, NULL, &infos, &count));
    return count;
}

void flip_bit(const char *path, off_t offset) {
    AUTO_CLOSE int fd = open(path, O_RDWR | O_CLOEXEC);
    struct stat status;
    OK(fstat(fd, &status));
    uint64_t place = (uint64_t)(offset < 0 ? status.st_size + offset : offset);
    unsigned char byte = 0;
    OK(pread_all(fd, &byte, 1, place));
    byte ^= 1;
    OK(pwrite_all(fd, &byte, 1, place));
    OK(futimens(fd, (struct timespec[]){status.st_atim, status.st_mtim}));
}

void write_file(const char *path, const void *bytes, size_t size) {
    AUTO_CLOSE int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    cr_assert(fd >= 0 && pwrite_all(fd, bytes, size, 0) == 0);
}
