/* Coded chunks in packs, and the ways of reading them. */
#include <fcntl.h>

#include "common/store/manifest.h"
#include "tests/unit/store/fixture.h"

STORE_SUITE(codecs);

/* Chunks that shrink, between runs of ones that do not. */
static char *mixed_bytes(size_t count) {
    char *bytes = bytes_of(1, count * CHUNK_SIZE);
    for (size_t i = 0; i < count; i++)
        if (i % 11 < 8)
            memset(bytes + i * CHUNK_SIZE + 1000 + i % 7 * 5001, 'x', CHUNK_SIZE / 2 - 1000);
    return bytes;
}

static struct snapshot_info save_bytes(struct store_writer_options options, const char *bytes,
                                       size_t count) {
    struct store_writer *writer = begin(options);
    struct blob blob;
    OK(store_writer_add_bytes(writer, bytes, count * CHUNK_SIZE, &blob));
    return finish(writer, blob);
}

static void expect_bulk(struct snapshot *snapshot, const char *bytes, size_t count) {
    AUTO_FREE struct hash *hashes = calloc(count, sizeof *hashes);
    AUTO_FREE char *found = aligned_alloc(PAGE_BYTES, count * CHUNK_SIZE);
    OK(snapshot_hashes(snapshot, &snapshot_info(snapshot)->log, hashes));
    OK(snapshot_read_unchecked(snapshot, hashes, count, found, NULL));
    cr_assert(memcmp(found, bytes, count * CHUNK_SIZE) == 0);
}

Test(codecs, every_way_of_reading_gives_the_bytes_back) {
    const size_t count = 45;
    AUTO_FREE char *bytes = mixed_bytes(count);
    for (enum codec codec = CODEC_LZ4; codec <= CODEC_ZSTD; codec++) {
        struct snapshot_info info =
            save_bytes((struct store_writer_options){.compress = codec}, bytes, count);
        cr_assert_lt(info.stored_bytes, count * CHUNK_SIZE / 4 * 3);
        struct snapshot *snapshot = open_snapshot(&info);
        expect_blob(snapshot, &info.log, bytes, count * CHUNK_SIZE);
        for (enum reading reading = READING_CACHED; reading <= READING_DIRECT; reading++) {
            snapshot_set_reading(snapshot, reading);
            expect_bulk(snapshot, bytes, count);
        }
        snapshot_close(snapshot);
        OK(store_forget(store, info.id));
    }
}

Test(codecs, a_copy_keeps_its_chunks_coded) {
    const size_t count = 11;
    AUTO_FREE char *bytes = mixed_bytes(count);
    struct snapshot_info info =
        save_bytes((struct store_writer_options){.compress = CODEC_ZSTD}, bytes, count);
    AUTO_SNAPSHOT struct snapshot *from = open_snapshot(&info);
    store_close(store);
    OK(store_open("other", STORE_WRITE, &store));
    struct store_writer *writer = begin((struct store_writer_options){0});
    OK(store_writer_copy(writer, from, &info.log, 1));
    struct snapshot_info copy = finish(writer, info.log);
    cr_assert_lt(copy.stored_bytes, info.stored_bytes + PAGE_BYTES * count);
    AUTO_SNAPSHOT struct snapshot *snapshot = open_snapshot(&copy);
    expect_bulk(snapshot, bytes, count);
}

Test(codecs, auto_takes_the_cpu_only_for_a_slow_disk_that_is_waited_for) {
    const size_t count = 1100;
    AUTO_FREE char *bytes = mixed_bytes(count);
    faults.write_delay_ns = NS_PER_S / 2;
    for (int durable = 0; durable < 2; durable++) {
        struct snapshot_info info =
            save_bytes((struct store_writer_options){.durable = durable, .compress = CODEC_AUTO},
                       bytes, count);
        cr_assert_eq(info.stored_bytes < count * CHUNK_SIZE,
                     durable && !file_is_in_memory(store->root));
        OK(store_forget(store, info.id));
    }
}

Test(codecs, a_cold_pack_is_read_past_the_page_cache) {
    const size_t count = 80;
    AUTO_FREE char *bytes = mixed_bytes(count);
    struct snapshot_info info = save_bytes((struct store_writer_options){0}, bytes, count);
    AUTO_SNAPSHOT struct snapshot *warm = open_snapshot(&info);
    cr_assert(!snapshot_is_cold(warm));
    if (file_is_in_memory(store->root))
        cr_skip_test("the temporary folder is not on a disk");

    AUTO_CLOSE int fd = open(largest_pack().text, O_RDONLY);
    OK(fdatasync(fd));
    OK(posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED));
    for (int turn = 0; turn < 2; turn++) {
        AUTO_SNAPSHOT struct snapshot *cold = open_snapshot(&info);
        cr_assert(snapshot_is_cold(cold));
        expect_bulk(cold, bytes, count);
    }
}

/* Bytes that do not decode to their name show whether a check has decoded them. */
static struct pack_ref save_misnamed(void) {
    struct store_writer *writer = begin((struct store_writer_options){0});
    struct pack_writer *packs;
    AUTO_FREE void *bytes = bytes_of(1, PAGE_BYTES);
    OK(pack_writer_new(writer, &packs));
    OK(pack_writer_put(packs, hash_of("name", 4), &(struct packed){bytes, PAGE_BYTES, CODEC_LZ4}));
    OK(pack_writer_finish(packs));
    struct snapshot_info info = finish(writer, (struct blob){0});
    AUTO_SNAPSHOT struct snapshot *snapshot = open_snapshot(&info);
    return snapshot_manifest(snapshot)->packs[0];
}

Test(codecs, only_a_suspect_pack_is_decoded_to_be_checked) {
    struct pack_ref ref = save_misnamed();
    cr_assert_eq(pack_is_whole(store, &ref, true), 1);
    OK(utimensat(AT_FDCWD, largest_pack().text, NULL, 0));
    cr_assert_eq(pack_is_whole(store, &ref, true), 0);
}

Test(codecs, rereading_finds_rot_in_a_coded_chunk_and_ignores_it_in_a_digest) {
    const size_t count = 8, rows = count + 1, footer_size = 48;
    AUTO_FREE char *bytes = mixed_bytes(count);
    struct store_writer_options options = {.compress = CODEC_LZ4, .reread = true};
    (void)save_bytes(options, bytes, count);
    struct path pack = largest_pack();
    flip_bit(pack.text, -(off_t)(rows * (sizeof(struct pack_entry) + 8) + footer_size));
    cr_assert_lt(save_bytes(options, bytes, count).stored_bytes, PAGE_BYTES);
    flip_bit(pack.text, 100);
    struct snapshot_info info = save_bytes(options, bytes, count);
    AUTO_SNAPSHOT struct snapshot *snapshot = open_snapshot(&info);
    expect_blob(snapshot, &info.log, bytes, count * CHUNK_SIZE);
}
