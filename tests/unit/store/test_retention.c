/* What a count to keep lets go, and the space that is left. */
#include <fcntl.h>
#include <glob.h>

#include "common/store/blob.h"
#include "common/store/manifest.h"
#include "common/store/repack.h"
#include "common/store/retention.h"
#include "tests/unit/store/fixture.h"

STORE_SUITE(retention);

static struct lineage started(void) {
    struct lineage lineage = {.started_ns = realtime_ns()};
    lineage_extend(&lineage);
    return lineage;
}

static struct lineage copy_of(struct lineage lineage) {
    lineage_extend(&lineage);
    return lineage;
}

/* Until the descriptor is closed. */
static int let_run(const struct lineage *lineage, bool for_dump) {
    int folder = open(STORE, O_RDONLY | O_CLOEXEC);
    cr_assert(lineage_lock(lineage, folder, for_dump));
    return folder;
}

/* The kinds are 'g', 's' for a suspend's, 'z' for a sleeper's, 'd' for a dump and 'p' for its part.
 */
static struct snapshot_info save_as(struct lineage *lineage, char kind, const char *tag,
                                    const struct memory *memory) {
    lineage->generations->dumps += kind == 'd' || kind == 'p';
    struct store_writer *writer = begin((struct store_writer_options){
        .reread = kind != 'g', .lineage = *lineage, .transient = kind == 'z', .outdates = true});
    struct snapshot_info info = {.kind = kind == 'd' ? SNAPSHOT_PROCESS : SNAPSHOT_GPU,
                                 .for_suspend = kind == 's' || kind == 'z',
                                 .for_dump = kind == 'p',
                                 .pid = INT_MAX};
    COPY_TEXT(info.tag, tag);
    OK(add_memory(writer, memory, &info.log));
    OK(store_writer_publish(writer, &info));
    store_writer_free(writer);
    return info;
}

static bool is_there(const struct snapshot_info *info) {
    return access(snapshot_path(info).text, F_OK) == 0;
}

static void keep(uint64_t count, const struct snapshot_info *fresh) {
    struct retention retention = {count, .fresh = fresh ? fresh->id : NULL};
    OK(MIN(retention_apply(store, retention), 0));
    OK(store_gc(store));
}

/* A word for each event, of a process's digit and a letter: a kind of snapshot, in capitals if it
 * has no tag; '+' if it starts; '!' if it runs to the end; or the digit of the one whose last dump
 * it is a copy of. The verdict has 'x' for each snapshot that goes. */
static void expect_verdict(struct retention retention, const char *history, const char *verdict) {
    struct lineage lineages[10] = {0};
    struct snapshot_info infos[16];
    AUTO_CLOSE int running = -1;
    size_t count = 0;
    for (size_t at = 0; at < strlen(history); at += 3) {
        struct lineage *lineage = &lineages[history[at] - '0'];
        char event = history[at + 1];
        if (event == '+')
            *lineage = started();
        else if (event == '!')
            running = let_run(lineage, false);
        else if (event <= '9')
            *lineage = copy_of(lineages[event - '0']);
        else
            infos[count++] = save_as(lineage, (char)(event | 0x20), event & 0x20 ? "job" : "",
                                     &(struct memory){0});
    }
    OK(MIN(retention_apply(store, retention), 0));
    char found[COUNT_OF(infos) + 1] = "";
    for (size_t i = 0; i < count; i++) {
        found[i] = is_there(&infos[i]) ? '.' : 'x';
        OK(store_forget(store, infos[i].id));
    }
    cr_assert_str_eq(found, verdict, "%s gave %s", history, found);
}

static const struct retention one = {.count = 1}, two = {.count = 2};

Test(retention, counts_each_series_and_spares_what_nothing_replaces) {
    expect_verdict((struct retention){0}, "1+ 1g 1g 1d 1d", "....");
    expect_verdict(two, "1+ 1g 1G 2+ 2g 3+ 3g 1G", "x....");
    expect_verdict(one, "1+ 1G 2+ 2G 1G 1g", "x...");
    expect_verdict(one, "1+ 1d 1d 1g 1g", "x.x.");
    expect_verdict(one, "1+ 1g 1s 2+ 2s", ".x.");
    expect_verdict(one, "1+ 2+ 3+ 1! 1S 2S 3S", ".x.");
    expect_verdict(one, "1+ 1! 1g 1g 2+ 2g 3+ 3g", "x.x.");
    expect_verdict(one, "1g 1g 1d 1G 1G", "xx.x."); /* as in a snapshot that has no lineage */
}

Test(retention, a_member_of_a_job_keeps_the_round_before) {
    expect_verdict((struct retention){1, .keeps_two = true}, "1+ 1! 1g 1g 1g", "x..");
    /* Process 2 has died in the second round, which is about to be taken back. */
    expect_verdict((struct retention){2, .keeps_two = true}, "3+ 3g 4+ 4g 1+ 2+ 1! 2g 1g 1g",
                   "x....");
}

Test(retention, tells_clones_and_neighbours_from_successors) {
    expect_verdict(one, "1+ 1d 21 31 2d 3d 3d", "x.x.");
    expect_verdict(two, "1+ 1D 21 31 2G 2G 3G 3G 3G", "...x..");
    expect_verdict(one, "1+ 1d 21 31 2d 3d 43 4d", "x.x.");
    expect_verdict(one, "1+ 1d 21 1d 2d", "x..");
    expect_verdict(one, "1+ 1! 1d 21 2d", "..");
    expect_verdict(one, "1+ 1D 1G 21 2D 32 3D", "xxx.");
    expect_verdict(one, "1+ 2+ 1d 2d", "..");
    expect_verdict(one, "1+ 2+ 1d 2d 3+ 3d", "xx.");
    expect_verdict(one, "1+ 1D 2+ 2D", "..");
}

Test(retention, a_job_that_is_restored_again_and_again_keeps_its_count) {
    for (uint64_t count = 1; count < 2 * LINEAGE_DEPTH; count += LINEAGE_DEPTH + 2) {
        struct lineage lineage = started();
        size_t before = listed_count();
        for (uint64_t round = 1; round < 3 * LINEAGE_DEPTH; round++) {
            struct snapshot_info dump = save_as(&lineage, 'd', "", &(struct memory){0});
            keep(count, &dump);
            cr_assert_eq(listed_count() - before, MIN(round, count));
            lineage = copy_of(lineage);
        }
    }
}

Test(retention, what_only_a_process_or_its_dump_needs_goes_when_that_ends) {
    struct lineage lineage = started();
    struct memory memory = memory_of(1, 2);
    AUTO_CLOSE int process = let_run(&lineage, false);
    struct snapshot_info suspend = save_as(&lineage, 's', "", &(struct memory){0});
    struct snapshot_info sleep = save_as(&lineage, 'z', "", &memory);
    struct snapshot_info earlier = save_as(&lineage, 'p', "", &memory);
    struct snapshot_info part = save_as(&lineage, 'p', "", &memory);
    AUTO_CLOSE int dump = let_run(&lineage, true);
    OK(store_gc(store));
    cr_assert(is_there(&sleep) && !is_there(&earlier) && is_there(&part));
    close_pointed(&dump);
    OK(store_gc(store));
    cr_assert(is_there(&sleep) && !is_there(&part));
    close_pointed(&process);
    OK(store_gc(store));
    cr_assert_eq(on_disk().bytes, suspend.stored_bytes);
}

static bool is_whole(const struct snapshot_info *info) {
    AUTO_SNAPSHOT struct snapshot *snapshot = NULL;
    AUTO_FREE void *bytes = NULL;
    return snapshot_open(store, info->id, &snapshot) == 0 &&
           snapshot_load(snapshot, &info->log, &bytes) == 0;
}

Test(retention, a_snapshot_that_has_built_on_rot_displaces_none_and_the_next_is_whole) {
    struct lineage lineage = started();
    struct memory all = memory_of(1, 8), most = memory_of(2, 7);
    struct snapshot_info first = save_as(&lineage, 'g', "", &all);
    struct snapshot_info whole = save_as(&lineage, 'g', "", &most);
    keep(1, &whole);
    cr_assert(!is_there(&first));
    flip_bit(largest_pack().text, 0);
    struct snapshot_info rotten = save_as(&lineage, 'g', "", &all);
    keep(1, &rotten);
    cr_assert(is_whole(&whole));
    struct snapshot_info next = save_as(&lineage, 'g', "", &all);
    keep(1, &next);
    cr_assert(is_whole(&next) && listed_count() == 1);
}

/* Reading marks a rotten pack, and retention must not have that help. */
static size_t count_whole(const struct snapshot_info *infos, size_t count,
                          enum snapshot_kind kind) {
    glob_t packs = {0};
    (void)glob(STORE "/packs/*", 0, NULL, &packs);
    AUTO_FREE struct stat *before = calloc(packs.gl_pathc + 1, sizeof *before);
    for (size_t i = 0; i < packs.gl_pathc; i++)
        OK(stat(packs.gl_pathv[i], &before[i]));
    size_t whole = 0;
    for (size_t i = 0; i < count; i++)
        whole += infos[i].kind >= kind && is_whole(&infos[i]);
    for (size_t i = 0; i < packs.gl_pathc; i++)
        OK(utimensat(AT_FDCWD, packs.gl_pathv[i],
                     (struct timespec[]){before[i].st_atim, before[i].st_mtim}, 0));
    globfree(&packs);
    return whole;
}

/* One of the last few snapshots' own files, or one of its packs. */
static struct path choose_file(const struct snapshot_info *infos, size_t count, uint64_t *state) {
    const struct snapshot_info *info = &infos[count - 1 - next_random(state) % MIN(count, 3)];
    struct path path = snapshot_path(info);
    AUTO_CLOSE int fd = open(path.text, O_RDONLY | O_CLOEXEC);
    AUTO_MANIFEST struct manifest manifest = {0};
    if (next_random(state) % 8 && manifest_read(fd, info->id, &manifest) == 0)
        (void)snprintf(
            path.text, sizeof path.text, STORE "/packs/%s",
            file_name(manifest.packs[next_random(state) % manifest.pack_count].id, PACK_SUFFIX)
                .text);
    return path;
}

static void harm(struct path file, uint64_t *state) {
    struct stat status;
    if (stat(file.text, &status) < 0 || !status.st_size)
        return;
    off_t place = (off_t)(next_random(state) % (uint64_t)status.st_size);
    uint64_t way = next_random(state) % 6;
    if (way == 0)
        OK(unlink(file.text));
    else if (way == 1)
        OK(truncate(file.text, place));
    else
        flip_bit(file.text, way == 2 ? -1 : place);
}

static int list_chunks(struct snapshot *snapshot, struct index *chunks) {
    const struct blob *log = &snapshot_info(snapshot)->log;
    struct hash hashes[MEMORY_CHUNKS_MAX];
    TRY(snapshot_hashes(snapshot, log, hashes));
    TRY(index_reserve(chunks, MEMORY_CHUNKS_MAX + 1));
    for (size_t i = 0; i < chunk_count(log->size); i++)
        index_add(chunks, &(struct location){hashes[i], .size = CHUNK_SIZE});
    index_add(chunks, &(struct location){log->root, .size = (uint32_t)blob_list(log).size});
    return 0;
}

static void count_repacked(void *count, const char *id, int result) {
    (void)id;
    *(int *)count += result == 0;
}

static int repack(void) {
    int count = 0;
    OK(store_repack(store, &(struct repack){list_chunks, count_repacked, .context = &count}));
    OK(store_gc_with(store, &(struct gc_options){0}));
    return count;
}

static uint64_t count_from(const char *variable, uint64_t usual) {
    const char *text = getenv(variable);
    return text ? strtoull(text, NULL, 10) : usual;
}

#define HISTORY 24

static void damage_and_retain(uint64_t seed) {
    uint64_t state = seed << 32, count = 1 + seed % 3;
    struct lineage lineage = started();
    struct memory memory = memory_of(1, 6);
    struct snapshot_info infos[HISTORY];
    for (size_t made = 1; made <= HISTORY; made++) {
        for (uint64_t left = next_random(&state) % 8; left; left--)
            memory.seeds[next_random(&state) % memory.count] = next_random(&state);
        bool dumps = next_random(&state) % 2, prunes = next_random(&state) % 3 == 0;
        struct store_writer *writer = begin(
            (struct store_writer_options){.reread = dumps, .lineage = lineage, .outdates = true});
        struct snapshot_info *fresh = &infos[made - 1];
        *fresh = (struct snapshot_info){.kind = dumps ? SNAPSHOT_PROCESS : SNAPSHOT_GPU};
        OK(add_memory(writer, &memory, &fresh->log));
        int result = store_writer_publish(writer, fresh); /* moving a chunk may meet rot */
        store_writer_free(writer);
        cr_assert(!dumps || count_whole(fresh, 1, SNAPSHOT_PROCESS), "seed %lu", seed);
        if (prunes)
            harm(choose_file(infos, made, &state), &state);

        bool had_dump = count_whole(infos, made, SNAPSHOT_PROCESS);
        bool had_any = count_whole(infos, made, SNAPSHOT_GPU);
        if (prunes || result == 0)
            keep(count, prunes ? NULL : fresh);
        if (prunes)
            (void)repack();
        cr_assert(!had_dump || count_whole(infos, made, SNAPSHOT_PROCESS), "seed %lu", seed);
        cr_assert(!had_any || count_whole(infos, made, SNAPSHOT_GPU), "seed %lu", seed);
        if (next_random(&state) % 2)
            harm(choose_file(infos, made, &state), &state);
    }
    cr_assert_lt(listed_count(), HISTORY - 4, "seed %lu", seed);
}

Test(retention, the_last_whole_snapshot_outlasts_any_damage) {
    for (uint64_t seed = 1; seed <= count_from("GPUSNAP_TEST_SEEDS", 24); seed++) {
        damage_and_retain(seed);
        store_close(TAKE(store));
        remove_tree(STORE);
        OK(store_open(STORE, STORE_WRITE, &store));
    }
}

/* Each round rewrites a batch, and leaves a chunk of it behind for long. */
static void change_most(struct memory *memory, uint64_t *state) {
    for (size_t i = 0; i < 8; i++)
        memory->seeds[i] = next_random(state);
    memory->seeds[8 + next_random(state) % (memory->count - 8)] = next_random(state);
}

Test(retention, periodic_dumps_fit_in_the_space_of_two_more_than_are_kept) {
    for (uint64_t count = 1; count <= 3; count += 2) {
        struct lineage lineage = started();
        struct memory memory = memory_of(1, 16);
        uint64_t state = 0, size = memory.count * CHUNK_SIZE;
        struct snapshot_info dump = {0};
        for (uint64_t round = count_from("GPUSNAP_TEST_ROUNDS", 80); round; round--) {
            change_most(&memory, &state);
            dump = save_as(&lineage, 'd', "job", &memory);
            cr_assert_leq(on_disk().bytes, (count + 2) * size);
            keep(count, &dump);
        }
        expect_saved(&dump, &memory);
    }
}

static void expect_repacking(void) {
    struct memory memories[12] = {memory_of(1, 16)};
    struct snapshot_info infos[COUNT_OF(memories)] = {save(memories)}, found;
    uint64_t state = 0;
    for (size_t i = 1; i < COUNT_OF(memories); i++) {
        memories[i] = memories[i - 1];
        change_most(&memories[i], &state);
        infos[i] = save(&memories[i]);
    }
    cr_assert_eq(repack(), 0);
    keep(2, NULL);
    uint64_t before = on_disk().bytes;
    cr_assert_gt(before, 60 * CHUNK_SIZE);

    faults.free_bytes = CHUNK_SIZE;
    (void)repack();
    cr_assert_eq(on_disk().bytes, before);
    faults.free_bytes = 0;
    struct snapshot *pin = open_snapshot(&infos[10]);
    cr_assert_eq(repack(), 0);
    snapshot_close(pin);

    cr_assert_eq(repack(), 2);
    cr_assert_lt(on_disk().bytes, 27 * CHUNK_SIZE);
    cr_assert_eq(repack(), 0);
    for (size_t i = 10; i < COUNT_OF(memories); i++) {
        expect_saved(&infos[i], &memories[i]);
        OK(store_find(store, infos[i].id, &found));
        cr_assert(found.created_ns == infos[i].created_ns &&
                  found.stored_bytes == infos[i].stored_bytes);
    }
}

Test(retention, repacking_sheds_dead_bytes_and_changes_nothing_else) {
    expect_repacking();
}

Test(retention, repacked_snapshots_still_share_their_chunks_in_a_crowded_store) {
    crowd();
    expect_repacking();
}

static struct name late_name = {.text = "prod"};

static bool name_meanwhile(void) {
    static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
    LOCK_SCOPE(&turn);
    if (!late_name.set_ns)
        OK(name_set(store, &late_name));
    return false;
}

Test(retention, a_name_that_comes_after_the_store_was_read_counts) {
    struct memory memory = memory_of(1, 2);
    struct snapshot_info named = save(&memory), other = save(&memory);
    (void)save(&memory);
    COPY_TEXT(late_name.id, named.id);
    cr_assert_eq(retention_apply(store, (struct retention){1, .gives_up = name_meanwhile}), 1);
    cr_assert(is_there(&named) && !is_there(&other));
}

Test(retention, a_later_snapshot_takes_a_name_that_was_set_by_a_faster_clock) {
    struct lineage lineage = started();
    struct name name = {.text = "job", .set_ns = realtime_ns() + 3600 * NS_PER_S};
    struct snapshot_info info = save_as(&lineage, 'd', "job", &(struct memory){0}), found;
    COPY_TEXT(name.id, info.id);
    OK(name_set(store, &name));
    info = save_as(&lineage, 'd', "job", &(struct memory){0});
    OK(store_find(store, "job", &found));
    cr_assert_str_eq(found.id, info.id);
}
