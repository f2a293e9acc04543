/* Whatever the bytes, reading symbols gives a result or a reason, and stays within them. */
#include "tests/unit/module/fixture.h"

#define ROUNDS 1500

static const char *const binary_images[] = {
    SAMPLE("linked-75.cubin"),     SAMPLE("linked-90.cubin"),      KERNELS("heap.fatbin"),
    KERNELS("kernels-lz4.fatbin"), KERNELS("kernels-zstd.fatbin"),
};

static bool is_accepted(const struct fenced *image) {
    struct image_source source = source_in_memory(image->bytes, image->size);
    AUTO_SYMBOLS symbols = {0};
    failure_set("%s", "");
    int result = image_symbols_read(&source, 90, &symbols);
    if (result != 0)
        cr_assert(result < 0 && failure_text()[0]);
    return result == 0;
}

static void damage_repeatedly(const char *path) {
    unsigned seed = 1, refusals = 0;
    AUTO_FENCED whole = fenced_file(path);
    for (unsigned round = 0; round < ROUNDS; round++) {
        AUTO_FENCED damaged = fenced_copy(whole.bytes, whole.size);
        size_t reach = round % 4 ? whole.size : 128; /* headers get more than their share */
        for (unsigned i = 0; i <= round % 16; i++)
            damaged.bytes[(size_t)rand_r(&seed) % reach] = (char)rand_r(&seed);
        refusals += !is_accepted(&damaged);
    }
    cr_assert(refusals > 0 && refusals < ROUNDS, "%s: %u refusals", path, refusals);
}

Test(damage, changed_bytes_are_survived) {
    for (size_t i = 0; i < COUNT_OF(binary_images); i++)
        damage_repeatedly(binary_images[i]);
    damage_repeatedly(SAMPLE("whole.ptx"));
}

Test(damage, a_cut_binary_is_refused) {
    for (size_t i = 0; i < COUNT_OF(binary_images); i++) {
        AUTO_FENCED whole = fenced_file(binary_images[i]);
        for (size_t size = 1; size < whole.size * 3 / 4; size += 1 + size / 8) {
            AUTO_FENCED cut = fenced_copy(whole.bytes, size);
            cr_assert(!is_accepted(&cut), "%s at %zu", binary_images[i], size);
        }
    }
}
