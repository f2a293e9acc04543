#include <stdio.h>
#include <sys/mman.h>

#include "common/module/fatbin.h"
#include "tests/unit/module/fixture.h"

#define KIND_LTO_IR 8

struct fatbin {
    struct fatbin_header header;
    char entries[64 * KIB];
};

static struct fatbin fatbin = {.header = {FATBIN_MAGIC, 1, sizeof fatbin.header, 0}};

static void add(struct fatbin *to, struct fatbin_entry entry, const void *payload, size_t size) {
    entry.header_size = sizeof entry;
    entry.payload_size = round_up(size, 8);
    cr_assert_leq(to->header.entries_size + sizeof entry + entry.payload_size, sizeof to->entries);
    char *end = to->entries + to->header.entries_size;
    memcpy(mempcpy(end, &entry, sizeof entry), payload, size);
    to->header.entries_size += sizeof entry + entry.payload_size;
}

static void add_ptx(unsigned capability, uint64_t flags, const char *declaration) {
    char text[128];
    int length = snprintf(text, sizeof text, ".version 7.0 .global %s;", declaration);
    add(&fatbin,
        (struct fatbin_entry){.kind = FATBIN_KIND_PTX, .capability = capability, .flags = flags},
        text, (size_t)length);
}

static void add_cubin(unsigned capability, const char *path) {
    AUTO_FENCED file = fenced_file(path);
    add(&fatbin, (struct fatbin_entry){.kind = FATBIN_KIND_CUBIN, .capability = capability},
        file.bytes, file.size);
}

static void assert_picks(unsigned capability, const char *globals) {
    AUTO_SYMBOLS symbols = symbols_in(&fatbin, fatbin_size(&fatbin), capability);
    assert_globals(&symbols, globals);
}

static bool picks_cubin(unsigned capability) {
    AUTO_SYMBOLS symbols = symbols_in(&fatbin, fatbin_size(&fatbin), capability);
    return symbols.kernel_count != 0;
}

Test(fatbin, the_built_images_use_the_codecs_in_their_names) {
    const struct {
        const char *path;
        uint64_t flag;
    } images[] = {{KERNELS("kernels.fatbin"), 0},
                  {KERNELS("kernels-lz4.fatbin"), FATBIN_FLAG_LZ4},
                  {KERNELS("kernels-zstd.fatbin"), FATBIN_FLAG_ZSTD}};
    for (size_t i = 0; i < COUNT_OF(images); i++) {
        AUTO_FENCED file = fenced_file(images[i].path);
        struct fatbin_entry entry;
        for (size_t at = sizeof fatbin.header; at < file.size;
             at += entry.header_size + entry.payload_size) {
            memcpy(&entry, file.bytes + at, sizeof entry);
            cr_assert_eq(entry.flags & (FATBIN_FLAG_LZ4 | FATBIN_FLAG_ZSTD), images[i].flag);
        }
    }
}

Test(fatbin, the_newest_ptx_that_the_device_can_run_is_picked) {
    add_ptx(80, 0, ".u8 for_80");
    add_ptx(75, 0, ".u8 for_75");
    add_ptx(90, FATBIN_FLAG_ONE_ARCHITECTURE, ".u8 for_90a");
    add_ptx(100, FATBIN_FLAG_ONE_FAMILY, ".u8 for_100f");
    assert_picks(70, "");
    assert_picks(75, " for_75:1");
    assert_picks(89, " for_80:1");
    assert_picks(90, " for_90a:1");
    assert_picks(103, " for_100f:1");
    assert_picks(120, " for_80:1");
}

Test(fatbin, a_cubin_outranks_ptx_within_its_own_family) {
    add_cubin(86, SAMPLE("linked-75.cubin"));
    add_ptx(89, 0, ".u8 in_ptx");
    cr_assert(!picks_cubin(80) && picks_cubin(86) && picks_cubin(89) && !picks_cubin(90));
    setenv("CUDA_FORCE_PTX_JIT", "1", true);
    assert_picks(89, " in_ptx:1");
}

Test(fatbin, entries_of_equal_rank_are_united) {
    add_ptx(90, 0, ".u64 both, differs[2], first");
    add_ptx(90, FATBIN_FLAG_ONE_ARCHITECTURE, ".u64 differs[3], second, both = second");
    assert_picks(90, " both:8& differs:0 first:8 second:8");
}

Test(fatbin, code_that_cannot_be_read_is_refused_only_if_it_would_be_picked) {
    add(&fatbin, (struct fatbin_entry){.kind = KIND_LTO_IR, .capability = 75}, "opaque", 6);
    assert_refused(&fatbin, sizeof fatbin, "neither a cubin nor PTX");
    add_ptx(75, 0, ".u8 plain");
    assert_picks(90, " plain:1");

    struct fatbin_entry entry = {
        .kind = FATBIN_KIND_PTX, .capability = 80, .compressed_size = 6, .plain_size = 99};
    add(&fatbin, entry, "packed", 6);
    assert_refused(&fatbin, sizeof fatbin, "neither LZ4 nor zstd");
    entry = (struct fatbin_entry){.kind = FATBIN_KIND_PTX, .capability = 90, .obfuscation_key = 1};
    add(&fatbin, entry, "secret", 6);
    assert_refused(&fatbin, sizeof fatbin, "obfuscated");
    assert_picks(75, " plain:1");
}

Test(fatbin, entries_for_other_devices_are_not_read_from_a_file) {
    add_ptx(90, 0, ".u8 wanted");
    add_cubin(120, SAMPLE("whole-120.cubin"));
    const uint64_t offset = 100, written = KIB; /* the file ends inside the cubin */
    AUTO_CLOSE int fd = memfd_create("fatbin", 0);
    cr_assert_eq(pwrite_all(fd, &fatbin, written, offset), 0);

    struct image_source source = {.fd = fd, .offset = offset, .size = fatbin_size(&fatbin)};
    AUTO_SYMBOLS symbols = {0};
    cr_assert_eq(image_symbols_read(&source, 120, &symbols), -OUTCOME_FAILED);
    cr_assert_eq(image_symbols_read(&source, 90, &symbols), 0, "%s", failure_text());
    assert_globals(&symbols, " wanted:1");
}

Test(fatbin, wrappers_are_looked_through) {
    add_ptx(75, 0, ".u8 x");
    struct fatbin_wrapper wrapper = {.magic = FATBIN_WRAPPER_MAGIC, .fatbin = &fatbin};
    const void *bytes;
    size_t size;
    for (wrapper.version = 1; wrapper.version <= 2; wrapper.version++) {
        cr_assert_eq(image_locate(&wrapper, &bytes, &size), 0);
        cr_assert(bytes == &fatbin && size == sizeof fatbin.header + fatbin.header.entries_size);
    }
    cr_assert_eq(image_locate(&wrapper, &bytes, &size), -OUTCOME_REFUSED);
}

Test(fatbin, a_wrapper_is_linked_at_load_if_only_its_parts_suit_the_device) {
    AUTO_FENCED part = fenced_file(KERNELS("kernels.fatbin"));
    add_cubin(80, SAMPLE("linked-75.cubin"));
    const void *parts[] = {part.bytes, NULL};
    struct fatbin_wrapper wrapper = {FATBIN_WRAPPER_MAGIC, 2, &fatbin, parts};
    cr_assert(image_is_linked_at_load(&wrapper, 90));
    cr_assert(!image_is_linked_at_load(&wrapper, 80));
    cr_assert(!image_is_linked_at_load(&wrapper, 70));
    cr_assert(!image_is_linked_at_load(&fatbin, 90));
}
