/* Random steps, checked against a plain list of what should be there. */
#include <fcntl.h>

#include "common/store/disk_index.h"
#include "tests/unit/store/fixture.h"

STORE_SUITE(model);

#define SLOTS 4
#define STEPS 300

struct slot {
    bool filled;
    struct memory memory;
    struct snapshot_info info;
    struct snapshot *pin;
};

static void forget(struct slot *slot) {
    if (slot->pin)
        FAILS(store_forget(store, slot->info.id), OUTCOME_REFUSED, "pinned");
    snapshot_close(TAKE(slot->pin));
    if (slot->filled)
        OK(store_forget(store, slot->info.id));
    slot->filled = false;
}

/* Few seeds, so that snapshots share chunks and bring dead ones back. */
static void mutate(struct memory *memory, uint64_t *state) {
    memory->count = next_random(state) % 24;
    for (size_t i = 0; i < memory->count; i++)
        if (next_random(state) % 4 == 0)
            memory->seeds[i] = next_random(state) % 100;
}

static void save_over(struct slot *slot, uint64_t *state) {
    mutate(&slot->memory, state);
    uint64_t dice = next_random(state);
    struct store_writer_options options = {
        .durable = dice & 1, .reread = dice & 2, .replaces = slot->filled ? slot->info.id : NULL};
    uint64_t before = on_disk().bytes;
    struct snapshot_info info = save_with(&slot->memory, options);
    cr_assert_eq(on_disk().bytes, before + info.stored_bytes);
    forget(slot);
    slot->info = info;
    slot->filled = true;
}

static void abandon(struct memory memory, uint64_t *state) {
    mutate(&memory, state);
    struct store_writer *writer = begin((struct store_writer_options){0});
    OK(add_memory(writer, &memory, &(struct blob){0}));
    store_writer_free(writer);
}

static void take_step(struct slot *slot, uint64_t *state) {
    switch (next_random(state) % 8) {
    case 0:
        forget(slot);
        break;
    case 1:
        abandon(slot->memory, state);
        break;
    case 2:
        if (slot->filled && !slot->pin)
            slot->pin = open_snapshot(&slot->info);
        break;
    case 3:
    case 4:
        OK(store_gc(store));
        break;
    default:
        save_over(slot, state);
    }
}

/* Loses the index, tears it, mixes its values up, or puts an earlier one back. */
static void upset_index(uint64_t *state) {
    static uint64_t earlier[2048], words[COUNT_OF(earlier)];
    static size_t earlier_size;
    AUTO_CLOSE int fd = open(INDEX, O_RDONLY | O_CLOEXEC);
    size_t size = (size_t)MAX(read(fd, words, sizeof words), 0), count = size / sizeof *words;
    if (size <= KIB)
        return;
    switch (next_random(state) % 12) {
    case 0:
        OK(unlink(INDEX));
        break;
    case 1:
        write_file(INDEX, words, next_random(state) % size);
        break;
    case 2:
        for (size_t i = KIB / sizeof *words + 1; i < count; i += 2)
            if (words[i])
                words[i] = words[(i + next_random(state) % 16 * 2) % count] |
                           (next_random(state) % 8 == 0);
        write_file(INDEX, words, size);
        break;
    case 3:
        memcpy(earlier, words, earlier_size = size);
        break;
    case 4: /* under today's header, so that it passes for current */
        memcpy(earlier, words, sizeof(struct disk_index_header));
        write_file(INDEX, earlier, earlier_size);
        break;
    default:
        break;
    }
}

static void run_steps(int steps) {
    const char *chosen = getenv("STORE_TEST_SEED");
    uint64_t state = (chosen ? strtoull(chosen, NULL, 10) : 1) << 32;
    cr_log_info("STORE_TEST_SEED=%u", (unsigned)(state >> 32));
    static struct slot slots[SLOTS];
    for (int step = 0; step < steps; step++) {
        upset_index(&state);
        take_step(&slots[next_random(&state) % SLOTS], &state);
        size_t filled = 0;
        for (const struct slot *slot = slots; slot < slots + SLOTS; slot++) {
            if (slot->filled)
                expect_saved(&slot->info, &slot->memory);
            filled += slot->filled;
        }
        cr_assert_eq(listed_count(), filled);
    }
    for (size_t i = 0; i < SLOTS; i++)
        forget(&slots[i]);
    OK(store_gc(store));
    cr_assert_eq(on_disk().files, 0);
}

Test(model, every_listed_snapshot_restores_after_every_step) {
    run_steps(STEPS);
}

Test(model, whatever_befalls_the_index) {
    crowd();
    run_steps(STEPS / 2);
}
