#include "tools/snapctl/restore/race.h"

#include "common/base/failure.h"
#include "common/base/util.h"

enum choice race_choose(enum reading reading, bool has_module, bool is_cold, size_t chunk_count) {
    if (reading == READING_CUFILE)
        return CHOICE_CUFILE;
    bool may_win = has_module && is_cold && chunk_count >= RACE_CHUNKS_MIN;
    return reading == READING_AUTO && may_win ? CHOICE_RACE : CHOICE_ORDINARY;
}

static int run_slice(struct race *race, bool by_cufile, size_t *done, uint64_t *ret_ns) {
    TRY(race->load(race->context, by_cufile, *done, RACE_SLICE_CHUNKS, ret_ns));
    *done += RACE_SLICE_CHUNKS;
    return 0;
}

int race_run(struct race *race, bool *ret_cufile_won) {
    uint64_t ordinary_ns = RACE_UNFINISHED, cufile_ns = RACE_UNFINISHED, spent_ns;
    size_t done = 0;
    /* The drive is not left idle while cuFile opens. The best slice counts, as opening slows some.
     */
    do {
        TRY(run_slice(race, false, &done, &spent_ns));
        ordinary_ns = MIN(ordinary_ns, spent_ns);
    } while (race->entry == ENTRY_OPENING && race->count - done >= 3 * RACE_SLICE_CHUNKS);
    if (race->entry == ENTRY_READY)
        TRY(run_slice(race, true, &done, &cufile_ns));

    /* A twentieth is within the noise of one slice. */
    bool won = cufile_ns < ordinary_ns - ordinary_ns / 20;
    TRY(race->load(race->context, won, done, race->count - done, &spent_ns));
    *ret_cufile_won = won;
    return 0;
}
