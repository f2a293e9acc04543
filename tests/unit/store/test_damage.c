/* Damage is reported, and never built upon. */
#include <fcntl.h>

#include "common/store/manifest.h"
#include "tests/unit/store/fixture.h"

#define CHUNKS 4

static struct memory memory;
static struct snapshot_info first;
static struct path pack;

static void save_first(void) {
    set_up();
    memory = memory_of(1, CHUNKS);
    first = save(&memory);
    pack = largest_pack();
}

TestSuite(damage, .init = save_first, .fini = tear_down, .timeout = 120);

static void expect_next_to_write(size_t chunks, struct store_writer_options options) {
    struct snapshot_info next = save_with(&memory, options);
    cr_assert_eq(next.changed_bytes, chunks * CHUNK_SIZE);
    expect_saved(&next, &memory);
}

static void expect_pack_shunned(void) {
    expect_next_to_write(CHUNKS, (struct store_writer_options){0});
    expect_next_to_write(0, (struct store_writer_options){0});
}

static void expect_unopenable(const char *words) {
    struct snapshot *snapshot;
    FAILS(snapshot_open(store, first.id, &snapshot), OUTCOME_DAMAGED, words);
    cr_assert(strstr(failure_text(), pack.text));
    cr_assert_eq(listed_count(), 1);
    expect_pack_shunned();
}

Test(damage, a_missing_pack) {
    OK(unlink(pack.text));
    expect_unopenable("is missing");
}

Test(damage, a_pack_cut_short) {
    OK(truncate(pack.text, 3 * CHUNK_SIZE));
    expect_unopenable("is cut short");
}

Test(damage, a_pack_that_grew) {
    OK(truncate(pack.text, MIB));
    expect_unopenable("rewritten");
}

Test(damage, a_fifo_in_place_of_a_pack) {
    OK(unlink(pack.text));
    OK(mkfifo(pack.text, 0600));
    expect_unopenable("is cut short");
}

Test(damage, any_bit_of_a_table_or_footer) {
    for (off_t offset = -CHUNKS * 32 - 48; offset < -1; offset++) {
        flip_bit(pack.text, offset);
        FAILS(snapshot_open(store, first.id, &(struct snapshot *){0}), OUTCOME_DAMAGED, "table");
        flip_bit(pack.text, offset);
    }
    flip_bit(pack.text, -1);
    expect_unopenable("table");
}

Test(damage, a_pack_cut_short_while_it_is_open) {
    AUTO_SNAPSHOT struct snapshot *snapshot = open_snapshot(&first);
    OK(truncate(pack.text, CHUNK_SIZE));
    FAILS(snapshot_load(snapshot, &first.log, &(void *){0}), OUTCOME_DAMAGED, "cut short");
}

Test(damage, a_rewritten_chunk_is_noticed_by_its_mtime) {
    flip_bit(pack.text, 100);
    OK(utimensat(AT_FDCWD, pack.text, NULL, 0));
    struct store_writer *writer = begin((struct store_writer_options){0});
    cr_assert_eq(store_writer_reuse(writer, &first.log), 0);
    store_writer_free(writer);
    expect_pack_shunned();
}

Test(damage, a_copied_pack_is_rehashed_once_and_reused) {
    struct stat sealed;
    struct stat after;
    OK(stat(pack.text, &sealed));
    OK(utimensat(AT_FDCWD, pack.text, NULL, 0));
    expect_next_to_write(0, (struct store_writer_options){0});
    OK(stat(pack.text, &after));
    cr_assert_eq(after.st_mtime, sealed.st_mtime);
}

Test(damage, decay_is_found_by_a_read_and_then_shunned) {
    flip_bit(pack.text, CHUNK_SIZE);
    AUTO_SNAPSHOT struct snapshot *snapshot = open_snapshot(&first);
    char byte;
    OK(snapshot_read(snapshot, &first.log, 0, &byte, 1));
    FAILS(snapshot_read(snapshot, &first.log, CHUNK_SIZE + 1, &byte, 1), OUTCOME_DAMAGED,
          pack.text);
    expect_pack_shunned();
}

Test(damage, decay_that_a_caller_marks_corrupt_is_shunned) {
    flip_bit(pack.text, CHUNK_SIZE);
    AUTO_SNAPSHOT struct snapshot *snapshot = open_snapshot(&first);
    struct hash hashes[CHUNKS];
    OK(snapshot_hashes(snapshot, &first.log, hashes));
    FAILS(snapshot_mark_corrupt(snapshot, hashes[1]), OUTCOME_DAMAGED, pack.text);
    expect_pack_shunned();
}

Test(damage, decay_is_found_by_rereading) {
    expect_next_to_write(0, (struct store_writer_options){.reread = true});
    flip_bit(pack.text, CHUNK_SIZE);
    expect_next_to_write(CHUNKS, (struct store_writer_options){.reread = true});
}

Test(damage, a_blob_in_a_decayed_pack_is_stored_again_when_rereading) {
    flip_bit(pack.text, 0);
    AUTO_FREE void *bytes = bytes_of(memory.seeds[0], CHUNK_SIZE);
    struct store_writer *writer = begin((struct store_writer_options){.reread = true});
    struct blob blob;
    OK(store_writer_add_bytes(writer, bytes, CHUNK_SIZE, &blob));
    struct snapshot_info next = finish(writer, blob);
    expect_saved(&next, &(struct memory){1, {memory.seeds[0]}});
}

static void date_to_another_boot(const struct snapshot_info *info) {
    AUTO_CLOSE int fd = open(snapshot_path(info).text, O_RDWR | O_CLOEXEC);
    AUTO_MANIFEST struct manifest manifest = {0};
    OK(manifest_read(fd, info->id, &manifest));
    manifest.boot.low++;
    OK(manifest_write(&manifest, fd));
}

Test(damage, an_unsynced_pack_from_another_boot_is_rehashed) {
    date_to_another_boot(&first);
    flip_bit(pack.text, 0);
    expect_pack_shunned();
}

Test(damage, a_synced_pack_from_another_boot_is_not_read_again) {
    struct snapshot_info synced =
        save_with(&memory, (struct store_writer_options){.durable = true});
    date_to_another_boot(&first);
    date_to_another_boot(&synced);
    flip_bit(pack.text, 0);
    cr_assert_eq(save(&memory).changed_bytes, 0);
}

static void count_damage(const char *id, void *context) {
    cr_assert_str_eq(id, first.id);
    cr_assert(strstr(failure_text(), id));
    ++*(int *)context;
}

Test(damage, any_bit_or_length_of_a_snapshot_file) {
    struct path path = snapshot_path(&first);
    struct stat status;
    OK(stat(path.text, &status));
    struct snapshot_info found;
    for (off_t offset = 0; offset < status.st_size; offset++) {
        flip_bit(path.text, offset);
        FAILS(store_find(store, first.id, &found), OUTCOME_DAMAGED, first.id);
        flip_bit(path.text, offset);
    }
    for (off_t size = status.st_size - 1; size >= 0; size--) {
        OK(truncate(path.text, size));
        FAILS(snapshot_open(store, first.id, &(struct snapshot *){0}), OUTCOME_DAMAGED, first.id);
    }
    OK(truncate(path.text, (off_t)GIB));
    FAILS(store_find(store, first.id, &found), OUTCOME_DAMAGED, "1.0 GiB");
    FAILS(store_find(store, "latest", &found), OUTCOME_DAMAGED, "unreadable");
    FAILS(store_find(store, "some tag", &found), OUTCOME_MISSING, "unreadable");
}

Test(damage, an_unreadable_snapshot_keeps_its_packs_until_it_is_forgotten) {
    flip_bit(snapshot_path(&first).text, 20);
    expect_pack_shunned();
    AUTO_FREE struct snapshot_info *infos = NULL;
    size_t count;
    int damaged = 0;
    OK(store_list(store, count_damage, &damaged, &infos, &count));
    cr_assert(count == 2 && damaged == 1);

    OK(store_gc(store));
    cr_assert_eq(access(pack.text, F_OK), 0);
    OK(store_forget(store, first.id));
    OK(store_gc(store));
    cr_assert_neq(access(pack.text, F_OK), 0);
}

Test(damage, collection_goes_on_beside_an_unreadable_snapshot) {
    flip_bit(snapshot_path(&first).text, 20);
    OK(utimensat(AT_FDCWD, pack.text, NULL, 0));
    sleep_ns(20 * NS_PER_MS); /* a tick of the file system's clock */
    struct memory other = memory_of(100, CHUNKS);
    OK(store_forget(store, save(&other).id));
    OK(store_gc(store));
    cr_assert_eq(on_disk().bytes, first.stored_bytes);
    flip_bit(snapshot_path(&first).text, 20);
    expect_saved(&first, &memory);
}

static int count_reread(void *total, uint64_t bytes) {
    *(_Atomic uint64_t *)total += bytes;
    return 0;
}

Test(damage, only_what_is_needed_and_unchecked_is_reread) {
    _Atomic uint64_t total = 0;
    struct store_writer_options options = {
        .reread = true, .on_reread = count_reread, .context = &total};
    struct memory half = memory_of(1, CHUNKS / 2);
    struct snapshot_info second = save_with(&half, options);
    cr_assert_eq(total, CHUNKS / 2 * CHUNK_SIZE);

    struct store_writer *writer = begin(options);
    cr_assert_eq(store_writer_trust(writer, second.id, &second.log, 1), 1);
    total = 0;
    OK(store_writer_reread_blobs(writer, &first.log, 1));
    cr_assert_eq(total / CHUNK_SIZE, CHUNKS / 2);
    total = 0;
    OK(add_memory(writer, &memory, &(struct blob){0}));
    cr_assert_eq(total, 0);
    store_writer_free(writer);
}

Test(damage, trust_in_one_copy_of_a_chunk_does_not_cover_another) {
    OK(rename(pack.text, "aside"));
    (void)save(&memory);
    flip_bit(largest_pack().text, 0);
    OK(rename("aside", pack.text));
    struct store_writer *writer = begin((struct store_writer_options){.reread = true});
    struct blob blob;
    cr_assert_eq(store_writer_trust(writer, first.id, &first.log, 1), 1);
    OK(add_memory(writer, &memory, &blob));
    struct snapshot_info next = finish(writer, blob);
    expect_saved(&next, &memory);
}

Test(damage, rot_that_is_found_late_moves_the_sound_chunks_too) {
    flip_bit(pack.text, CHUNK_SIZE);
    AUTO_FREE void *sound = bytes_of(memory.seeds[0], CHUNK_SIZE);
    AUTO_FREE void *rotten = bytes_of(memory.seeds[1], CHUNK_SIZE);
    struct store_writer *writer = begin((struct store_writer_options){.reread = true});
    struct blob blob, other;
    OK(store_writer_add_bytes(writer, sound, CHUNK_SIZE, &blob));
    OK(store_writer_add_bytes(writer, rotten, CHUNK_SIZE, &other));
    struct snapshot_info next = finish(writer, blob);
    OK(unlink(pack.text));
    AUTO_SNAPSHOT struct snapshot *snapshot = open_snapshot(&next);
    expect_blob(snapshot, &blob, sound, CHUNK_SIZE);
    expect_blob(snapshot, &other, rotten, CHUNK_SIZE);
}
