/* Whatever a crowded store's index holds, a writer's snapshot reads back right. */
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/store/disk_index.h"
#include "common/store/writer.h"
#include "tests/fuzz/fuzz.h"

static const char *const texts[] = {"one", "two", "three"};
static struct store *store;

static struct snapshot_info save(const char *text) {
    struct store_writer *writer;
    struct snapshot_info info = {.kind = SNAPSHOT_GPU};
    REQUIRE(store_writer_new(store, &(struct store_writer_options){0}, &writer) == 0);
    REQUIRE(store_writer_add_bytes(writer, text, strlen(text), &info.log) == 0);
    REQUIRE(store_writer_publish(writer, &info) == 0);
    store_writer_free(writer);
    return info;
}

static void open_store(void) {
    REQUIRE(store_open("../store", STORE_WRITE, &store) == 0);
    store->crowd_snapshots = 1;
    for (size_t i = 0; i < COUNT_OF(texts); i++)
        (void)save(texts[i]);
}

/* The header is made current, or the writer would mend the index before it used it. */
static void plant(const uint8_t *bytes, size_t size) {
    struct disk_index_header header;
    memcpy(&header, bytes, sizeof header);
    header.stamp_s = 2;
    header.boot = current_boot();
    header.checksum = hash_of(&header, offsetof(struct disk_index_header, checksum));
    AUTO_CLOSE int fd = openat(store->root, DISK_INDEX_NAME, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    REQUIRE(ftruncate(fd, (off_t)size) == 0 && pwrite_all(fd, bytes, size, 0) == 0);
    REQUIRE(pwrite_all(fd, &header, sizeof header, 0) == 0);
    REQUIRE(futimens(store->snapshots, (struct timespec[]){{.tv_sec = 2}, {.tv_sec = 2}}) == 0);
}

static void fuzz_index(const uint8_t *bytes, size_t size) {
    if (size < sizeof(struct disk_index_header))
        return;
    plant(bytes, size);
    const char *text = texts[size % COUNT_OF(texts)];
    struct snapshot_info info = save(text);
    struct snapshot *snapshot;
    AUTO_FREE void *read_back = NULL;
    REQUIRE(store_gc_with(store, &(struct gc_options){0}) == 0);
    REQUIRE(is_accepted(snapshot_open(store, info.id, &snapshot)));
    REQUIRE(snapshot_load(snapshot, &info.log, &read_back) == 0 && strcmp(read_back, text) == 0);
    snapshot_close(snapshot);
    REQUIRE(store_forget(store, info.id) == 0);
}

static void seed_index(void) {
    open_store();
    AUTO_CLOSE int fd = openat(store->root, DISK_INDEX_NAME, O_RDONLY | O_CLOEXEC);
    add_file_as_seed(fd);
}

const struct target index_targets[] = {
    {"index", fuzz_index, seed_index},
    {0},
};
