/* Compares and scrubs snapshots of one region, saved to a real store. */
#include <fcntl.h>
#include <glob.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tests/unit/snapctl/scratch.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/doctor/checks.h"
#include "tools/snapctl/snapshot/compare.h"
#include "tools/snapctl/snapshot/scrub.h"

/* This breaks the assertions if it comes before criterion.h. */
#include <criterion/redirect.h>

#define BASE 0x200000000000

static unsigned char memory[4 * CHUNK_SIZE];

struct extent {
    uint64_t offset, size;
};

static void set_up(void) {
    scratch_store_open();
    unsigned seed = 1;
    for (size_t i = 0; i < sizeof memory; i++)
        memory[i] = (unsigned char)rand_r(&seed);
}

TestSuite(stored, .init = set_up, .fini = scratch_remove);

static struct stored save(const struct extent *extents) {
    struct store_writer *writer = scratch_writer();
    struct log_writer log = {0};
    struct record region = {RECORD_REGION, BASE, .memory.size = 2 * MIB};
    ASSERT_DONE(store_writer_add_bytes(writer, memory, sizeof memory, &region.content));
    ASSERT_DONE(log_append(&log, &(struct record){.type = RECORD_CONTEXT}));
    ASSERT_DONE(log_append(&log, &region));
    for (; extents->size; extents++)
        ASSERT_DONE(log_append(&log, &(struct record){RECORD_ALLOCATION, BASE + extents->offset, 1,
                                                      2, .memory.size = extents->size}));
    struct snapshot_info info = scratch_publish(writer, log.bytes, log.size);
    free(log.bytes);

    struct stored stored = {0};
    ASSERT_DONE(stored_open(scratch_path, info.id, &stored));
    return stored;
}

#define SAVE(...) save((struct extent[]){__VA_ARGS__, {0}})

static void expect_change(const struct change *change, enum change_kind kind, uint64_t offset,
                          uint64_t changed_bytes) {
    cr_expect_eq(change->kind, kind);
    cr_expect_eq(change->block.address, BASE + offset);
    cr_expect_eq(change->changed_bytes, changed_bytes);
}

Test(stored, a_change_in_a_shared_chunk_belongs_to_one_allocation) {
    AUTO_STORED struct stored before = SAVE({0, 100}, {512, 100}, {1024, 3 * CHUNK_SIZE});
    memory[600]++;
    memory[2 * CHUNK_SIZE]++;
    AUTO_STORED struct stored after = SAVE({1024, 3 * CHUNK_SIZE}, {512, 100}, {0, 100});

    struct changes changes = {0};
    ASSERT_DONE(compare_blocks(&before, &after, RECORD_ALLOCATION, NULL, &changes));
    cr_assert_eq(changes.count, 2);
    expect_change(&changes.items[0], CHANGE_CHANGED, 512, 100);
    expect_change(&changes.items[1], CHANGE_CHANGED, 1024, CHUNK_SIZE);
    cr_expect_eq(changes.changed_bytes, 100 + CHUNK_SIZE);
    free(changes.items);
}

Test(stored, allocations_come_go_and_grow) {
    AUTO_STORED struct stored before = SAVE({0, 100}, {512, 100});
    AUTO_STORED struct stored after = SAVE({512, 300}, {1024, 8});

    struct changes changes = {0};
    ASSERT_DONE(compare_blocks(&before, &after, RECORD_ALLOCATION, NULL, &changes));
    cr_assert_eq(changes.count, 3);
    expect_change(&changes.items[0], CHANGE_REMOVED, 0, 0);
    expect_change(&changes.items[1], CHANGE_RESIZED, 512, 200);
    expect_change(&changes.items[2], CHANGE_ADDED, 1024, 8);
    free(changes.items);
}

static void expect_map(const struct stored *before, const struct stored *after, const char *cells,
                       uint64_t zero, uint64_t unchanged, uint64_t changed) {
    struct changes changes = {0};
    struct map map = {0};
    ASSERT_DONE(before ? compare_blocks(before, after, RECORD_ALLOCATION, &map, &changes)
                       : compare_with_nothing(after, RECORD_ALLOCATION, &map));
    cr_expect(!before || changes.changed_bytes == changed);
    free(changes.items);
    AUTO_JSON json_t *document = memory_map_json(&map, NULL);
    cr_expect_str_eq(json_string_value(json_object_get(document, "cells")), cells);
    cr_expect_eq(map.bytes[SHADE_ZERO], zero);
    cr_expect_eq(map.bytes[SHADE_UNCHANGED], unchanged);
    cr_expect_eq(map.bytes[SHADE_CHANGED], changed);
}

Test(stored, the_map_shows_cleared_and_new_bytes_as_changed) {
    const size_t chunk = CHUNK_SIZE;
    memset(memory + 2 * chunk, 0, 2 * chunk);
    AUTO_STORED struct stored before = SAVE({0, 3 * chunk});
    memset(memory + chunk, 0, chunk);
    AUTO_STORED struct stored after = SAVE({0, 3 * chunk + 10});

    expect_map(&before, &after, "=#.#", chunk, chunk, chunk + 10);
    expect_map(NULL, &after, "#...", 2 * chunk + 10, 0, chunk);
}

/* Flips a bit in the stored copy of these bytes. */
static void rot(const void *bytes) {
    AUTO_FREE char *pattern = text_format("%s/packs/*", scratch_path);
    CLEANUP(globfree) glob_t packs;
    cr_assert_eq(glob(pattern, 0, NULL, &packs), 0);
    cr_assert_eq(packs.gl_pathc, 1);
    AUTO_CLOSE int fd = open(packs.gl_pathv[0], O_RDWR);
    size_t size = (size_t)lseek(fd, 0, SEEK_END);
    unsigned char *pack = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    cr_assert_neq(pack, MAP_FAILED);
    *(unsigned char *)memmem(pack, size, bytes, 64) ^= 1;
    cr_assert_eq(munmap(pack, size), 0);
}

Test(stored, a_shared_chunk_is_read_once_and_its_damage_named_at_each_address) {
    memcpy(memory + 2 * CHUNK_SIZE, memory, CHUNK_SIZE);
    memcpy(memory + 3 * CHUNK_SIZE, memory, CHUNK_SIZE);
    AUTO_STORED struct stored stored = SAVE({0, sizeof memory});
    CLEANUP(scrub_free) struct scrub scrub = {0};
    ASSERT_DONE(scrub_run(&stored, &scrub));
    cr_expect_eq(scrub.count, 0);
    cr_expect_eq(scrub.read_bytes, 2 * CHUNK_SIZE);

    rot(memory);
    ASSERT_DONE(scrub_run(&stored, &scrub));
    cr_assert_eq(scrub.count, 2);
    cr_expect(scrub.damages[0].offset == 0 && scrub.damages[0].size == CHUNK_SIZE);
    cr_expect(scrub.damages[1].offset == 2 * CHUNK_SIZE && scrub.damages[1].size == 2 * CHUNK_SIZE);
}

/* Leaves its file empty, as a power cut may. */
static struct snapshot_info save_unreadable(void) {
    struct snapshot_info info = scratch_publish(scratch_writer(), "", 0);
    AUTO_FREE char *path = text_format("%s/snapshots/%s.snapshot", scratch_path, info.id);
    cr_assert_eq(truncate(path, 0), 0);
    return info;
}

Test(stored, latest_warns_of_an_unreadable_snapshot_and_an_id_does_not) {
    struct snapshot_info older = scratch_publish(scratch_writer(), "", 0);
    struct snapshot_info newer = save_unreadable(), found;
    cr_redirect_stderr();
    ASSERT_DONE(stored_find(scratch_path, older.id, &found));
    ASSERT_DONE(stored_find(scratch_path, "latest", &found));
    cr_expect_str_eq(found.id, older.id);
    AUTO_FREE char *warning =
        text_format("snapctl: warning: 'latest' passes over a snapshot that may be newer: "
                    "snapshot %s is damaged: its file holds 0 B\n",
                    newer.id);
    cr_expect_stderr_eq_str(warning);
}

Test(stored, doctor_names_the_file_that_stops_the_collector) {
    struct snapshot_info info = save_unreadable();
    CLEANUP(doctor_free) struct doctor doctor = {0};
    doctor_check_store(&doctor, scratch_path);
    cr_expect_eq(doctor.findings[0].verdict, VERDICT_WARN);
    cr_expect(strstr(doctor.findings[0].detail, info.id), "%s", doctor.findings[0].detail);
}
