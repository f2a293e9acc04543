/* Pins, locks, and what may be deleted. */
#include <fcntl.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/file.h>
#include <sys/wait.h>

#include "common/store/usage.h"
#include "tests/unit/store/fixture.h"

STORE_SUITE(gc);

static const struct store_writer_options plain;

Test(gc, deletes_only_what_no_snapshot_needs) {
    struct memory kept = memory_of(1, 4);
    struct memory wider = memory_of(1, 12);
    struct snapshot_info first = save(&kept);
    struct snapshot_info second = save(&wider);
    write_file(STORE "/packs/notes.pack", "", 0);
    OK(store_forget(store, second.id));
    OK(store_forget(store, second.id));
    FAILS(store_forget(store, "../gpusnap-store"), OUTCOME_USAGE, "not a snapshot's id");
    OK(store_gc(store));
    cr_assert_eq(on_disk().bytes, first.stored_bytes);
    cr_assert_eq(access(STORE "/packs/notes.pack", F_OK), 0);
    expect_saved(&first, &kept);
}

Test(gc, goes_on_past_a_file_that_cannot_be_deleted) {
    struct memory memory = memory_of(1, 2);
    OK(store_forget(store, save(&memory).id));
    OK(mkdir(STORE "/snapshots/0123456789abcdef.part", 0700));
    FAILS(store_gc(store), OUTCOME_FAILED, "0123456789abcdef.part");
    cr_assert_eq(on_disk().files, 1);
}

Test(gc, a_pin_refuses_forgetting) {
    struct memory memory = memory_of(1, 2);
    struct snapshot_info info = save(&memory);
    struct snapshot *snapshot = open_snapshot(&info);
    snapshot_close(open_snapshot(&info));
    FAILS(store_forget(store, info.id), OUTCOME_REFUSED, "pinned");
    snapshot_close(snapshot);
    OK(store_forget(store, info.id));
    FAILS(snapshot_open(store, info.id, &snapshot), OUTCOME_MISSING, info.id);
}

Test(gc, a_live_writer_holds_it_off) {
    struct memory old = memory_of(1, 2);
    struct memory memory = memory_of(1, 4);
    struct snapshot_info first = save(&old);
    struct store_writer *writer = begin(plain);
    struct blob blob;
    OK(add_memory(writer, &memory, &blob));
    OK(store_forget(store, first.id));
    OK(store_gc(store));
    struct snapshot_info second = finish(writer, blob);
    expect_saved(&second, &memory);
}

Test(gc, a_writer_waits_for_it_until_the_deadline) {
    AUTO_CLOSE int lock = open(STORE "/gpusnap-store", O_RDWR | O_CLOEXEC);
    OK(flock(lock, LOCK_EX));
    struct store_writer_options options = {.deadline_ns = monotonic_ns() + 20 * NS_PER_MS};
    struct store_writer *writer;
    FAILS(store_writer_new(store, &options, &writer), OUTCOME_RETRY, "timed out");
    cr_assert_geq(monotonic_ns(), options.deadline_ns);
}

Test(gc, a_writer_that_gives_up_takes_nothing_from_another) {
    struct memory memory = memory_of(1, 4);
    struct store_writer *quitter = begin(plain);
    OK(add_memory(quitter, &memory, &(struct blob){0}));
    struct snapshot_info info = save(&memory);
    store_writer_free(quitter);
    cr_assert_eq(on_disk().bytes, info.stored_bytes);
    expect_saved(&info, &memory);
}

Test(gc, removes_what_a_killed_writer_left) {
    struct memory kept = memory_of(1, 2);
    struct memory lost = memory_of(1, 8);
    struct snapshot_info info = save(&kept);
    pid_t child = fork();
    if (child == 0) {
        struct store_writer *writer;
        if (store_writer_new(store, &plain, &writer) == 0)
            (void)add_memory(writer, &lost, &(struct blob){0});
        (void)raise(SIGKILL);
    }
    cr_assert_eq(waitpid(child, NULL, 0), child);
    write_file(STORE "/snapshots/0123456789abcdef.part", "GSNP", 4);
    write_file(STORE "/packs/0123456789abcdef.dead", "half", 4);
    cr_assert_gt(on_disk().bytes, 8 * CHUNK_SIZE);
    cr_assert_eq(listed_count(), 1);
    OK(store_gc(store));
    cr_assert_eq(on_disk().bytes, info.stored_bytes);
    expect_saved(&info, &kept);
}

Test(gc, an_open_snapshot_outlives_the_store) {
    struct memory memory = memory_of(1, 4);
    struct snapshot_info info = save(&memory);
    AUTO_SNAPSHOT struct snapshot *snapshot = open_snapshot(&info);
    remove_tree(STORE);
    FAILS(try_save(&memory, plain, &info), OUTCOME_FAILED, "deleted");
    cr_assert_eq(listed_count(), 0);
    OK(store_forget(store, info.id));
    OK(store_gc(store));
    store_close(TAKE(store));
    expect_memory(snapshot, &memory);
}

static int open_count(void) {
    int count = 0;
    for (int fd = 0; fd < 256; fd++)
        count += fcntl(fd, F_GETFD) >= 0;
    return count;
}

Test(gc, a_forked_child_drops_all_and_unlocks_nothing) {
    struct memory memory = memory_of(1, 4);
    struct snapshot_info info = save(&memory);
    store_close(store);
    int before = open_count();
    OK(store_open(STORE, STORE_WRITE, &store));
    AUTO_SNAPSHOT struct snapshot *snapshot = open_snapshot(&info);
    struct store_writer *writer = begin(plain);

    pid_t child = fork();
    if (child == 0) {
        store_drop_inherited();
        _exit(open_count() - before);
    }
    int status = -1;
    cr_assert_eq(waitpid(child, &status, 0), child);
    cr_assert_eq(status, 0);
    FAILS(store_forget(store, info.id), OUTCOME_REFUSED, "pinned");
    expect_memory(snapshot, &memory);
    store_writer_free(writer);
}

static void *open_and_close(void *must_end) {
    while (!*(_Atomic bool *)must_end) {
        struct store *opened = NULL;
        if (store_open(STORE, STORE_READ, &opened) == 0)
            store_close(opened);
    }
    return NULL;
}

Test(gc, a_forked_child_drops_what_another_thread_opens_or_closes_meanwhile) {
    store_close(TAKE(store));
    store_watch_forks();
    int before = open_count(), kept = 0;
    _Atomic bool must_end = false;
    pthread_t thread;
    OK(thread_start(&thread, open_and_close, &must_end));
    for (int i = 0; i < 50; i++) {
        pid_t child = fork();
        if (child == 0) {
            store_drop_inherited();
            _exit(open_count() - before);
        }
        int status = -1;
        kept += waitpid(child, &status, 0) != child || status != 0;
    }
    must_end = true;
    pthread_join(thread, NULL);
    cr_expect_eq(kept, 0, "%d children kept descriptors", kept);
}

Test(gc, cycles_do_not_pile_data_up) {
    struct memory memory = memory_of(1, 40);
    struct snapshot_info info = save(&memory);
    uint64_t state = 0;
    for (int cycle = 0; cycle < 150; cycle++) {
        for (int i = 0; i < 5; i++)
            memory.seeds[next_random(&state) % memory.count] = next_random(&state);
        replace(&memory, &info);
        cr_assert_lt(on_disk().bytes, 2 * memory.count * (CHUNK_SIZE + KIB));
    }
    expect_saved(&info, &memory);
}

Test(gc, a_pack_is_rewritten_only_if_it_is_sparse_and_can_go) {
    struct memory memory = memory_of(1, 10);
    struct snapshot_info info = save(&memory);
    memory.count = 6;
    replace(&memory, &info);
    cr_assert_eq(info.changed_bytes, 0);

    memory.count = 4;
    struct snapshot_info other = save(&memory);
    cr_assert_eq(other.changed_bytes, 0);
    replace(&memory, &info);
    cr_assert_eq(info.changed_bytes, 0);

    OK(store_forget(store, other.id));
    faults.free_bytes = CHUNK_SIZE;
    replace(&memory, &info);
    cr_assert_eq(info.changed_bytes, 0);

    faults.free_bytes = 0;
    replace(&memory, &info);
    cr_assert_eq(info.changed_bytes, 4 * CHUNK_SIZE);
    cr_assert_lt(on_disk().bytes, 5 * CHUNK_SIZE);
    expect_saved(&info, &memory);
}

Test(gc, a_reused_blob_moves_out_of_a_sparse_pack) {
    const size_t size = CHUNK_SIZE + 9;
    AUTO_FREE void *kept = bytes_of(1, size);
    AUTO_FREE void *dropped = bytes_of(2, MIB);
    struct store_writer *writer = begin(plain);
    struct blob blob;
    OK(store_writer_add_bytes(writer, dropped, MIB, &blob));
    OK(store_writer_add_bytes(writer, kept, size, &blob));
    struct snapshot_info first = finish(writer, blob);

    writer = begin((struct store_writer_options){.replaces = first.id});
    cr_assert_eq(store_writer_reuse(writer, &blob), 1);
    struct snapshot_info second = finish(writer, blob);
    OK(store_forget(store, first.id));
    OK(store_gc(store));
    cr_assert_lt(on_disk().bytes, 2 * size);
    AUTO_SNAPSHOT struct snapshot *snapshot = open_snapshot(&second);
    expect_blob(snapshot, &blob, kept, size);
}

Test(gc, a_snapshot_needs_a_bounded_number_of_small_packs) {
    struct memory memory = memory_of(1, MEMORY_CHUNKS_MAX);
    struct snapshot_info info = {0};
    for (size_t count = 1; count <= MEMORY_CHUNKS_MAX; count++) {
        memory.count = count;
        info = save(&memory);
    }
    int before = open_count();
    AUTO_SNAPSHOT struct snapshot *snapshot = open_snapshot(&info);
    cr_assert_leq(open_count() - before, 64 + 3);
    expect_memory(snapshot, &memory);
}

static int read_latest(void) {
    struct snapshot_info info;
    AUTO_SNAPSHOT struct snapshot *snapshot = NULL;
    AUTO_FREE void *bytes = NULL;
    TRY(store_find(store, "latest", &info));
    TRY(snapshot_open(store, info.id, &snapshot));
    return snapshot_load(snapshot, &info.log, &bytes);
}

static int save_and_drop(uint64_t seed) {
    struct memory memory = memory_of(seed % 8, 2);
    struct snapshot_info info = {0};
    TRY(try_save(&memory, (struct store_writer_options){.deadline_ns = UINT64_MAX}, &info));
    int result = read_latest();
    if (result != -OUTCOME_MISSING)
        TRY(result);
    while ((result = store_forget(store, info.id)) == -OUTCOME_REFUSED)
        sleep_ns(NS_PER_MS);
    return result < 0 ? result : store_gc(store);
}

static int race(void *context, unsigned worker) {
    (void)context;
    for (uint64_t round = 0; round < 200; round++) {
        int result = worker % 2 ? read_latest() : save_and_drop(round + worker);
        if (result != -OUTCOME_MISSING)
            TRY(result);
    }
    return 0;
}

Test(gc, readers_and_writers_never_see_it_at_work) {
    OK(run_parallel(4, race, NULL));
    OK(store_gc(store));
    cr_assert_eq(on_disk().files, 0);
}

Test(gc, a_file_that_cannot_be_opened_can_be_forgotten) {
    drop_privilege();
    struct memory memory = memory_of(1, 2);
    struct snapshot_info info = save(&memory);
    OK(chmod(snapshot_path(&info).text, 0));
    OK(store_gc(store));
    cr_assert_eq(on_disk().bytes, info.stored_bytes);
    OK(store_forget(store, info.id));
    OK(store_gc(store));
    cr_assert_eq(on_disk().files, 0);
}

static atomic_bool has_run_gc;

/* The next writer begins before the last one ends, unless it is giving way. */
static void *make_next_writer(void *writer) {
    store_give_way(store, false, UINT64_MAX);
    OK(store_writer_new(store, &(struct store_writer_options){.deadline_ns = UINT64_MAX}, writer));
    return NULL;
}

static void *relay_writers(void *first) {
    struct store_writer *writer = first;
    while (!has_run_gc) {
        pthread_t thread;
        struct store_writer *next;
        OK(thread_start(&thread, make_next_writer, &next));
        struct timespec soon = realtime_after_ms(200);
        bool has_begun = pthread_timedjoin_np(thread, NULL, &soon) == 0;
        store_writer_free(writer);
        if (!has_begun)
            pthread_join(thread, NULL);
        writer = next;
    }
    store_writer_free(writer);
    return NULL;
}

Test(gc, gets_its_turn_among_writers_that_always_overlap) {
    struct memory memory = memory_of(1, 2);
    struct snapshot_info info = save(&memory);
    uint64_t before = on_disk().bytes;
    OK(store_forget(store, info.id));
    pthread_t thread;
    OK(thread_start(&thread, relay_writers, begin(plain)));
    struct gc_options gc_options = {.deadline_ns = monotonic_ns() + 30 * NS_PER_S};
    OK(store_gc_with(store, &gc_options));
    has_run_gc = true;
    pthread_join(thread, NULL);
    cr_assert_not(gc_options.met_writer);
    cr_assert_eq(on_disk().files, 0);
    cr_assert(gc_options.freed_bytes > 2 * CHUNK_SIZE && gc_options.freed_bytes < before);
}

Test(gc, the_usage_foretells_what_is_freed) {
    struct memory memory = memory_of(1, 6);
    uint64_t state = 7;
    for (int round = 0; round < 20; round++) {
        for (int i = 0; i < 3; i++) {
            memory.seeds[next_random(&state) % memory.count] = 1 + next_random(&state) % 24;
            (void)save(&memory);
        }
        AUTO_USAGE struct usage usage = {0};
        OK(usage_read(&usage, store));
        cr_assert_eq(usage.total_bytes, on_disk().bytes);
        for (struct usage_entry *entry = usage.entries; entry < usage.entries + usage.count;
             entry++) {
            if (next_random(&state) % 2)
                continue;
            uint64_t left = on_disk().bytes - usage_bytes_alone(&usage, entry);
            usage_set_dropped(&usage, entry, true);
            OK(store_forget(store, entry->info.id));
            OK(store_gc(store));
            cr_assert_eq(on_disk().bytes, left);
        }
        cr_assert_eq(on_disk().bytes, usage.total_bytes - usage_reclaimable(&usage));
    }
}
