/* A crowded store, whose writers read only what its index points them to. */
#include <fcntl.h>

#include "common/store/disk_index.h"
#include "tests/unit/store/fixture.h"

static const struct store_writer_options plain;
static struct memory memory;
static struct snapshot_info first;

static void save_first(void) {
    set_up();
    crowd();
    memory = memory_of(1, 4);
    first = save(&memory);
}

TestSuite(disk_index, .init = save_first, .fini = tear_down, .timeout = 120);

static void expect_next_to_write(size_t chunks, const struct memory *next) {
    struct snapshot_info info = save(next);
    cr_assert_eq(info.changed_bytes, chunks * CHUNK_SIZE);
    expect_saved(&info, next);
}

/* Hides a change to the folder from the index. */
static void keep_stamp(const struct stat *before) {
    OK(utimensat(AT_FDCWD, STORE "/snapshots",
                 (struct timespec[]){before->st_atim, before->st_mtim}, 0));
}

static struct stat status_of(const char *path) {
    struct stat status;
    OK(stat(path, &status));
    return status;
}

/* As a build that knows no index would. */
static struct snapshot_info save_unindexed(const struct memory *next) {
    OK(rename(INDEX, "aside"));
    store->crowd_snapshots = SIZE_MAX;
    struct snapshot_info info = save(next);
    cr_assert_neq(access(INDEX, F_OK), 0);
    OK(rename("aside", INDEX));
    crowd();
    return info;
}

Test(disk_index, a_writer_reads_no_snapshot_that_it_is_not_led_to) {
    struct memory other = memory_of(11, 2);
    struct stat before = status_of(STORE "/snapshots");
    struct snapshot_info hidden = save_unindexed(&other);
    keep_stamp(&before);
    expect_next_to_write(0, &memory);

    struct hash hash = hidden.log.root;
    bool lacking;
    struct store_writer *writer = begin(plain);
    store_writer_lacks(writer, &hash, 1, &lacking);
    cr_assert(lacking);
    store_writer_free(writer);

    writer = begin((struct store_writer_options){.follows = hidden.id});
    cr_assert_eq(store_writer_reuse(writer, &hidden.log), 1);
    store_writer_free(writer);

    OK(store_gc(store));
    expect_next_to_write(0, &other);
}

Test(disk_index, what_an_older_build_wrote_is_shared) {
    struct memory other = memory_of(11, 2);
    save_unindexed(&other);
    expect_next_to_write(0, &other);
}

Test(disk_index, a_lost_or_spoiled_index_is_rebuilt) {
    OK(unlink(INDEX));
    expect_next_to_write(0, &memory);
    flip_bit(INDEX, offsetof(struct disk_index_header, newest_ns) + 7);
    cr_assert_lt(save(&memory).created_ns, first.created_ns + 1000 * NS_PER_S);
    OK(truncate(INDEX, 100));
    expect_next_to_write(0, &memory);
    cr_assert_gt(status_of(INDEX).st_size, 100);
}

Test(disk_index, sharing_outlives_the_snapshot_that_the_index_names) {
    OK(store_forget(store, save(&memory).id));
    expect_next_to_write(0, &memory);
}

Test(disk_index, the_index_never_brings_back_a_pack_that_no_snapshot_names) {
    struct stat before = status_of(STORE "/snapshots");
    OK(store_forget(store, first.id));
    keep_stamp(&before);
    expect_next_to_write(memory.count, &memory);
}

Test(disk_index, a_suspect_pack_is_shunned_for_its_newer_copy) {
    struct path pack = largest_pack();
    flip_bit(pack.text, 0);
    OK(utimensat(AT_FDCWD, pack.text, NULL, 0));
    expect_next_to_write(memory.count, &memory);
    struct snapshot_info next =
        save_with(&memory, (struct store_writer_options){.follows = first.id});
    cr_assert_eq(next.changed_bytes, 0);
    expect_saved(&next, &memory);
}

static struct hash hash_of_seed(uint64_t seed) {
    AUTO_FREE void *bytes = bytes_of(seed, CHUNK_SIZE);
    return hash_of(bytes, CHUNK_SIZE);
}

Test(disk_index, a_held_chunk_is_not_traded_for_a_newer_copy_that_is_damaged) {
    struct memory fewer = memory_of(11, 2), more = memory_of(11, 8);
    struct store_writer *early = begin(plain), *late = begin(plain);
    struct blob early_blob, late_blob;
    OK(add_memory(early, &fewer, &early_blob));
    OK(add_memory(late, &more, &late_blob));
    struct snapshot_info whole = finish(early, early_blob);
    finish(late, late_blob);
    flip_bit(largest_pack().text, 0);
    OK(utimensat(AT_FDCWD, largest_pack().text, NULL, 0));

    struct hash shared = hash_of_seed(11), other = hash_of_seed(18);
    bool held, missing;
    struct store_writer *writer = begin((struct store_writer_options){.follows = whole.id});
    store_writer_holds(writer, &shared, 1, &held);
    OK(store_writer_need(writer, &other, 1, &missing));
    cr_assert(held && missing);
    OK(store_writer_need(writer, &shared, 1, &missing));
    cr_assert_not(missing);
    store_writer_free(writer);
}

Test(disk_index, an_unsynced_pack_from_another_boot_is_rehashed) {
    AUTO_CLOSE int fd = open(snapshot_path(&first).text, O_RDWR | O_CLOEXEC);
    AUTO_MANIFEST struct manifest manifest = {0};
    OK(manifest_read(fd, first.id, &manifest));
    manifest.boot.low++;
    OK(manifest_write(&manifest, fd));
    flip_bit(largest_pack().text, 0);
    expect_next_to_write(memory.count, &memory);
}

Test(disk_index, a_sparse_pack_is_rewritten_only_if_it_can_go) {
    memory.count = 1;
    struct snapshot_info other = save(&memory);
    replace(&memory, &first);
    cr_assert_eq(first.changed_bytes, 0);
    OK(store_forget(store, other.id));
    OK(store_gc(store));
    replace(&memory, &first);
    cr_assert_lt(on_disk().bytes, 2 * CHUNK_SIZE);
    expect_saved(&first, &memory);
}

Test(disk_index, gc_rests_until_something_is_forgotten) {
    const char *garbage = STORE "/packs/0123456789abcdef.pack";
    OK(store_gc(store));
    write_file(garbage, "", 0);
    struct snapshot_info second = save(&memory);
    OK(store_gc(store));
    cr_assert_eq(access(garbage, F_OK), 0);
    OK(store_forget(store, second.id));
    save(&memory);
    OK(store_gc(store));
    cr_assert_neq(access(garbage, F_OK), 0);
}

Test(disk_index, a_store_that_has_shrunk_drops_its_index) {
    store->crowd_snapshots = 2;
    OK(store_gc(store));
    cr_assert_eq(access(INDEX, F_OK), 0);
    OK(store_forget(store, first.id));
    OK(store_gc(store));
    cr_assert_neq(access(INDEX, F_OK), 0);
}

#define WORDS 4000

/* Each number is a tiny chunk. */
static int add_words(void *writer, unsigned worker) {
    for (uint64_t i = 0; i < WORDS; i++) {
        uint64_t word = (i + (uint64_t)worker * WORDS / 4) % WORDS;
        TRY(store_writer_add_bytes(writer, &word, sizeof word, &(struct blob){0}));
    }
    return 0;
}

/* More than the index has room for, so the next writer makes a larger one. */
Test(disk_index, landmarks_lead_a_long_list_to_its_packs) {
    off_t size = status_of(INDEX).st_size;
    struct store_writer *writer = begin(plain);
    OK(add_words(writer, 0));
    finish(writer, (struct blob){0});

    static struct hash hashes[WORDS - 200];
    static bool lacking[COUNT_OF(hashes)];
    for (uint64_t word = 100; word < WORDS - 100; word++)
        hashes[word - 100] = hash_of(&word, sizeof word);
    writer = begin(plain);
    store_writer_lacks(writer, hashes, COUNT_OF(hashes), lacking);
    store_writer_free(writer);
    cr_assert_null(memchr(lacking, true, sizeof lacking));
    cr_assert_gt(status_of(INDEX).st_size, size);
}

Test(disk_index, threads_find_packs_while_others_use_them) {
    for (uint64_t word = 0; word < WORDS;) {
        struct store_writer *writer = begin(plain);
        for (uint64_t end = word + WORDS / 8; word < end; word++)
            OK(store_writer_add_bytes(writer, &word, sizeof word, &(struct blob){0}));
        finish(writer, (struct blob){0});
    }
    size_t files = on_disk().files;
    struct store_writer *writer = begin((struct store_writer_options){.reread = true});
    OK(run_parallel(4, add_words, writer));
    finish(writer, (struct blob){0});
    cr_assert_eq(on_disk().files, files + 1);
}
