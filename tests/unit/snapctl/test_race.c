#include <criterion/criterion.h>

#include "tools/snapctl/restore/race.h"

#define COUNT (RACE_CHUNKS_MIN + 5)
#define SLICE RACE_SLICE_CHUNKS
#define NEVER 100

Test(race, auto_races_only_where_cufile_may_win) {
    cr_expect_eq(race_choose(READING_AUTO, true, true, RACE_CHUNKS_MIN), CHOICE_RACE);
    cr_expect_eq(race_choose(READING_AUTO, false, true, COUNT), CHOICE_ORDINARY);
    cr_expect_eq(race_choose(READING_AUTO, true, false, COUNT), CHOICE_ORDINARY);
    cr_expect_eq(race_choose(READING_AUTO, true, true, RACE_CHUNKS_MIN - 1), CHOICE_ORDINARY);
    cr_expect_eq(race_choose(READING_DIRECT, true, true, COUNT), CHOICE_ORDINARY);
    cr_expect_eq(race_choose(READING_CUFILE, false, false, 1), CHOICE_CUFILE);
}

/* An ordinary slice takes 1000 ns. */
struct track {
    size_t opening_slices;
    enum entry entry;
    uint64_t cufile_ns;
    struct race race;
    size_t done, by_cufile;
};

static int load(void *context, bool by_cufile, size_t first, size_t count, uint64_t *ret_ns) {
    struct track *track = context;
    cr_assert(first == track->done && count <= COUNT - first);
    cr_assert(!by_cufile || track->race.entry == ENTRY_READY);
    track->done += count;
    track->by_cufile += by_cufile ? count : 0;
    if (track->done >= track->opening_slices * SLICE)
        track->race.entry = track->entry;
    *ret_ns = by_cufile ? track->cufile_ns : 1000;
    return 0;
}

/* Returns how many chunks cuFile was given. */
static size_t run(size_t opening_slices, enum entry entry, uint64_t cufile_ns) {
    struct track track = {.opening_slices = opening_slices, .entry = entry, .cufile_ns = cufile_ns};
    track.race = (struct race){.count = COUNT, .load = load, .context = &track};
    bool won;
    cr_assert_eq(race_run(&track.race, &won), 0);
    cr_expect_eq(track.done, COUNT);
    cr_expect_eq(won, track.by_cufile > SLICE);
    return track.by_cufile;
}

Test(race, the_rest_goes_to_a_cufile_that_is_clearly_faster) {
    cr_expect_eq(run(1, ENTRY_READY, 900), COUNT - SLICE);
    cr_expect_eq(run(1, ENTRY_READY, 980), SLICE);
    cr_expect_eq(run(1, ENTRY_READY, RACE_UNFINISHED), SLICE);
}

Test(race, loading_does_not_wait_for_cufile_to_open) {
    cr_expect_eq(run(3, ENTRY_READY, 1), COUNT - 3 * SLICE);
    cr_expect_eq(run(3, ENTRY_WITHDRAWN, 1), 0);
    cr_expect_eq(run(NEVER, ENTRY_READY, 1), 0);
}
