/* What goes in comes out, and is stored once. */
#include <fcntl.h>

#include "common/store/pack.h"
#include "tests/unit/store/fixture.h"

STORE_SUITE(blobs);

static const struct store_writer_options plain;

Test(blobs, the_zero_chunk_has_the_name_that_is_built_in) {
    AUTO_FREE void *zeros = bytes_of(0, CHUNK_SIZE);
    cr_assert(hash_is_of_zeros(hash_of(zeros, CHUNK_SIZE)));
    cr_assert_not(hash_is_of_zeros(hash_of(zeros, CHUNK_SIZE - 1)));
}

Test(blobs, round_trip_at_each_edge_of_size) {
    const size_t sizes[] = {
        0,   1,       16,         CHUNK_SIZE - 1, CHUNK_SIZE, CHUNK_SIZE + 1, 2 * CHUNK_SIZE,
        MIB, MIB + 1, 3 * MIB - 1};
    for (uint64_t i = 0; i < 2 * COUNT_OF(sizes); i++) {
        size_t size = sizes[i / 2];
        AUTO_FREE void *bytes = bytes_of(i % 2 ? i : 0, size);
        struct store_writer *writer = begin(plain);
        struct blob blob;
        OK(store_writer_add_bytes(writer, bytes, size, &blob));
        struct snapshot_info info = finish(writer, blob);
        AUTO_SNAPSHOT struct snapshot *snapshot = open_snapshot(&info);
        expect_blob(snapshot, &blob, bytes, size);
    }
}

Test(blobs, a_part_of_a_file_reads_back_in_any_part) {
    const size_t size = 5 * CHUNK_SIZE + 77;
    AUTO_FREE char *bytes = bytes_of(1, size + 100);
    write_file("image", bytes, size + 100);
    AUTO_CLOSE int fd = open("image", O_RDONLY | O_CLOEXEC);
    struct store_writer *writer = begin(plain);
    struct blob blob;
    FAILS(store_writer_add_file(writer, fd, size, 101, &blob), OUTCOME_FAILED, "ends early");
    OK(store_writer_add_file(writer, fd, 9, size, &blob));
    struct snapshot_info info = finish(writer, blob);

    AUTO_SNAPSHOT struct snapshot *snapshot = open_snapshot(&info);
    AUTO_FREE char *part = bytes_of(0, size);
    for (uint64_t state = 0; state < 200;) {
        size_t offset = next_random(&state) % (size + 1);
        size_t length = next_random(&state) % (size - offset + 1);
        OK(snapshot_read(snapshot, &blob, offset, part, length));
        cr_assert_eq(memcmp(part, bytes + 9 + offset, length), 0);
    }
    FAILS(snapshot_read(snapshot, &blob, size, part, 1), OUTCOME_USAGE, "outside");
    FAILS(snapshot_read(snapshot, &blob, UINT64_MAX, part, 2), OUTCOME_USAGE, "outside");
}

Test(blobs, trees_of_hash_lists_round_trip_at_each_depth) {
    const size_t per_list = CHUNK_SIZE / sizeof(struct hash);
    const size_t counts[] = {1, per_list, per_list + 1, 3 * per_list + 5};
    struct memory palette = memory_of(0, 7);
    struct hash names[7];
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        AUTO_FREE void *chunk = bytes_of(i, CHUNK_SIZE);
        names[i] = hash_of(chunk, CHUNK_SIZE);
    }
    for (const size_t *count = counts; count < counts + COUNT_OF(counts); count++) {
        AUTO_FREE struct hash *hashes = bytes_of(0, *count * sizeof *hashes);
        for (size_t i = 0; i < *count; i++)
            hashes[i] = names[(i + 1) % 7];
        struct store_writer *writer = begin(plain);
        struct blob blob;
        OK(add_memory(writer, &palette, &blob));
        OK(store_writer_add_hashes(writer, hashes, *count, &blob));
        struct snapshot_info first = finish(writer, blob);

        writer = begin(plain);
        cr_assert_eq(store_writer_reuse(writer, &blob), 1);
        struct snapshot_info second = finish(writer, blob);
        OK(store_forget(store, first.id));
        OK(store_gc(store));

        AUTO_SNAPSHOT struct snapshot *snapshot = open_snapshot(&second);
        AUTO_FREE struct hash *read = bytes_of(0, *count * sizeof *read);
        OK(snapshot_hashes(snapshot, &blob, read));
        cr_assert_eq(memcmp(read, hashes, *count * sizeof *read), 0);
        AUTO_FREE char *last = bytes_of(*count % 7, CHUNK_SIZE);
        char end[10];
        OK(snapshot_read(snapshot, &blob, *count * CHUNK_SIZE - sizeof end, end, sizeof end));
        cr_assert_eq(memcmp(end, last + CHUNK_SIZE - sizeof end, sizeof end), 0);
    }
}

Test(blobs, bytes_and_hashes_name_the_same_blob_across_several_packs) {
    const size_t count = PACK_SIZE_MAX / CHUNK_SIZE + 3;
    AUTO_FREE char *bytes = bytes_of(1, count * CHUNK_SIZE);
    AUTO_FREE struct hash *hashes = bytes_of(0, count * sizeof *hashes);
    AUTO_FREE bool *missing = bytes_of(0, count);
    for (size_t i = 0; i < count; i++)
        hashes[i] = hash_of(bytes + i * CHUNK_SIZE, CHUNK_SIZE);

    struct store_writer *writer = begin(plain);
    struct pack_writer *packs;
    struct blob by_hashes;
    struct blob by_bytes;
    OK(store_writer_need(writer, hashes, count, missing));
    OK(pack_writer_new(writer, &packs));
    OK(add_raw(packs, hashes, count, bytes));
    OK(pack_writer_finish(packs));
    OK(store_writer_add_hashes(writer, hashes, count, &by_hashes));
    OK(store_writer_add_bytes(writer, bytes, count * CHUNK_SIZE, &by_bytes));
    cr_assert(hash_equal(by_bytes.root, by_hashes.root));
    struct snapshot_info info = finish(writer, by_bytes);
    cr_assert_lt(info.stored_bytes, count * CHUNK_SIZE + MIB);
    struct stat status;
    OK(stat(largest_pack().text, &status));
    cr_assert_leq((uint64_t)status.st_size, PACK_SIZE_MAX);

    AUTO_SNAPSHOT struct snapshot *snapshot = open_snapshot(&info);
    memset(bytes, 0, count * CHUNK_SIZE);
    OK(snapshot_read_unchecked(snapshot, hashes, count, bytes, NULL));
    for (size_t i = 0; i < count; i++)
        OK(!hash_equal(hashes[i], hash_of(bytes + i * CHUNK_SIZE, CHUNK_SIZE)));
}

Test(blobs, only_new_distinct_nonzero_chunks_are_missing) {
    struct memory memory = {6, {1, 2, 0, 1, 3, 0}};
    struct snapshot_info first = save(&memory);
    cr_assert_eq(first.changed_bytes, 3 * CHUNK_SIZE);
    cr_assert_eq(first.stored_bytes, on_disk().bytes);

    struct memory changed = {6, {3, 2, 4, 1, 4, 0}};
    struct snapshot_info second = save(&changed);
    cr_assert_eq(second.changed_bytes, CHUNK_SIZE);
    cr_assert_eq(first.stored_bytes + second.stored_bytes, on_disk().bytes);
    cr_assert_lt(save(&memory).stored_bytes, KIB);
    expect_saved(&first, &memory);
    expect_saved(&second, &changed);
}

Test(blobs, an_unknown_blob_is_not_reused) {
    struct store_writer *writer = begin(plain);
    cr_assert_eq(store_writer_reuse(writer, &(struct blob){0}), 1);
    cr_assert_eq(store_writer_reuse(writer, &(struct blob){5, hash_of("hello", 5)}), 0);
    cr_assert_eq(store_writer_reuse(writer, &(struct blob){GIB, hash_of("hello", 5)}), 0);
    store_writer_free(writer);
}

Test(blobs, a_snapshot_with_a_gap_is_never_listed) {
    struct store_writer *writer = begin(plain);
    struct hash hash = hash_of("x", 1);
    struct snapshot_info info = {.kind = SNAPSHOT_GPU};
    bool missing;
    FAILS(store_writer_add_hashes(writer, &hash, 1, &info.log), OUTCOME_FAILED, "not declared");
    OK(store_writer_need(writer, &hash, 1, &missing));
    FAILS(store_writer_publish(writer, &info), OUTCOME_FAILED, "never written");
    store_writer_free(writer);
    cr_assert_eq(on_disk().files, 0);
}

#define THREADS 4
#define SMALL_BLOBS 70000 /* more than one pack's table holds */

struct crowd {
    struct store_writer *writer;
    struct blob blobs[SMALL_BLOBS];
};

/* Each thread adds them all, so that they race for every chunk. */
static int add_small_blobs(void *context, unsigned worker) {
    struct crowd *crowd = context;
    for (size_t i = 0; i < SMALL_BLOBS; i++) {
        AUTO_FREE void *bytes = bytes_of(i, 1 + i % 100);
        struct blob blob;
        TRY(store_writer_add_bytes(crowd->writer, bytes, 1 + i % 100, &blob));
        if (worker == 0)
            crowd->blobs[i] = blob;
    }
    return 0;
}

static void add_small_blobs_from(unsigned threads) {
    static struct crowd crowd;
    crowd.writer = begin(plain);
    OK(run_parallel(threads, add_small_blobs, &crowd));
    struct snapshot_info info = finish(crowd.writer, crowd.blobs[0]);
    cr_assert_leq(on_disk().files, threads + 2);
    cr_assert_lt(faults.writes, 20);
    cr_assert_lt(info.stored_bytes, SMALL_BLOBS * (51 + sizeof(struct pack_entry)));

    AUTO_SNAPSHOT struct snapshot *snapshot = open_snapshot(&info);
    for (size_t i = 0; i < SMALL_BLOBS; i++) {
        AUTO_FREE void *bytes = bytes_of(i, 1 + i % 100);
        expect_blob(snapshot, &crowd.blobs[i], bytes, 1 + i % 100);
    }
}

Test(blobs, small_blobs_share_packs_and_writes) {
    add_small_blobs_from(1);
}

Test(blobs, racing_threads_store_each_chunk_once) {
    add_small_blobs_from(THREADS);
}
