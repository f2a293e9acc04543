/* Syncing, and disks that fill up or fail. */
#include <sys/resource.h>

#include "tests/unit/store/fixture.h"

STORE_SUITE(disk);

static const struct store_writer_options durable = {.durable = true};

Test(disk, only_a_durable_snapshot_syncs_and_it_syncs_the_packs_of_others) {
    struct memory memory = memory_of(1, 4);
    save(&memory);
    cr_assert_eq(faults.syncs, 0);
    cr_assert_eq(save_with(&memory, durable).changed_bytes, 0);
    cr_assert_eq(faults.pack_syncs, 2);
    /* Its file, the marker, both folders, the store and its parent. */
    cr_assert_geq(faults.syncs - faults.pack_syncs, 6);
}

Test(disk, a_plain_lack_of_room_is_reported_before_any_write) {
    struct memory memory = memory_of(1, 32);
    faults.free_bytes = MIB;
    FAILS(try_save(&memory, durable, &(struct snapshot_info){0}), OUTCOME_RETRY, "needs 2.0 MiB");
    cr_assert(strstr(failure_text(), "1.0 MiB free"));
    cr_assert_eq(faults.writes, 0);
}

Test(disk, a_snapshot_that_may_fit_compressed_is_tried_but_never_fills_the_disk) {
    struct memory memory = memory_of(1, 24);
    faults.free_bytes = MIB;
    FAILS(try_save(&memory, (struct store_writer_options){.compress = CODEC_AUTO},
                   &(struct snapshot_info){0}),
          OUTCOME_RETRY, "needs about 1.5 MiB");
    cr_assert_eq(faults.writes, 0);
}

/* Fails the first call, then the second, and so on until the snapshot gets through. */
static void sweep(atomic_int *calls, int *failing, enum outcome outcome, const char *words) {
    struct memory old = memory_of(1, 4);
    struct memory memory = {6, {1, 11, 2, 12, 3, 13}};
    struct snapshot_info kept = save(&old);
    struct snapshot_info info = {0};
    for (*failing = 1;; ++*failing) {
        *calls = 0;
        int result = try_save(&memory, durable, &info);
        if (*calls < *failing)
            break;
        FAILS(result, outcome, words);
        cr_assert_eq(listed_count(), 1);
        if (outcome != OUTCOME_RETRY) /* packs that were listed for a moment are left to it */
            OK(store_gc(store));
        cr_assert_eq(on_disk().bytes, kept.stored_bytes);
    }
    cr_assert_gt(*failing, 5);
    expect_saved(&kept, &old);
    expect_saved(&info, &memory);
}

Test(disk, a_full_disk_at_any_write_leaves_nothing) {
    sweep(&faults.writes, &faults.failing_write, OUTCOME_RETRY, "needs about 192.");
}

Test(disk, a_failure_of_any_sync_lists_nothing) {
    sweep(&faults.syncs, &faults.failing_sync, OUTCOME_FAILED, "Input/output error");
}

static void forget_all_but(const struct snapshot_info *kept) {
    struct snapshot_info latest;
    for (;;) {
        OK(store_find(store, "latest", &latest));
        if (strcmp(latest.id, kept->id) == 0)
            break;
        OK(store_forget(store, latest.id));
    }
    OK(store_gc(store));
}

/* A write to the index may fail too, but that fails nothing. */
Test(disk, a_full_disk_at_any_write_of_a_crowded_store_loses_nothing) {
    struct memory old = memory_of(1, 2);
    struct memory memory = {3, {1, 11, 2}};
    struct snapshot_info kept = save(&old);
    crowd();
    int headroom = 0;
    for (int failing = 1;; failing++) {
        struct snapshot_info info = {0};
        (void)unlink(INDEX);
        faults.writes = 0;
        faults.failing_write = failing;
        int result = try_save(&memory, durable, &info);
        faults.failing_write = 0;
        if (faults.writes < failing)
            break;
        if (result == 0) {
            headroom++;
            cr_assert_eq(info.changed_bytes, CHUNK_SIZE);
            cr_assert_eq(save(&memory).changed_bytes, 0);
            expect_saved(&info, &memory);
            forget_all_but(&kept);
        } else {
            FAILS(result, OUTCOME_RETRY, "needs about");
        }
        cr_assert_eq(on_disk().bytes, kept.stored_bytes);
    }
    cr_assert_gt(headroom, 10);
    expect_saved(&kept, &old);
}

static void expect_shortage(int resource, rlim_t most, const char *words) {
    struct memory memory = memory_of(1, 4);
    struct rlimit before;
    OK(getrlimit(resource, &before));
    OK(setrlimit(resource, &(struct rlimit){most, before.rlim_max}));
    int result = try_save(&memory, durable, &(struct snapshot_info){0});
    OK(setrlimit(resource, &before));
    FAILS(result, OUTCOME_RETRY, words);
    cr_assert_eq(on_disk().files, 0);
}

Test(disk, a_limit_on_file_size_raises_no_signal) {
    expect_shortage(RLIMIT_FSIZE, CHUNK_SIZE, "File too large");
}

Test(disk, a_limit_on_descriptors_is_a_shortage) {
    expect_shortage(RLIMIT_NOFILE, 3, "Too many open files");
}
