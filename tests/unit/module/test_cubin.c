/* What nvcc makes: cubins, and the same code as PTX and fatbins for comparison. */
#include <elf.h>

#include "tests/unit/module/fixture.h"

#define SAMPLE_GLOBALS(more)                                                                       \
    " $str:4 constant_pointer:8& constants:16 holder:16& initialised:4" more " zeroed:400"

static const char *const kernel_images[] = {
    KERNELS("kernels.ptx"),        KERNELS("kernels.cubin"),       KERNELS("kernels.fatbin"),
    KERNELS("kernels-lz4.fatbin"), KERNELS("kernels-zstd.fatbin"),
};

static void assert_located_whole(const char *path) {
    AUTO_FENCED file = fenced_file(path);
    const void *bytes;
    size_t size;
    cr_assert_eq(image_locate(file.bytes, &bytes, &size), 0, "%s: %s", path, failure_text());
    cr_assert(bytes == file.bytes && size == file.size, "%s: %zu of %zu", path, size, file.size);
}

Test(cubin, an_image_is_located_whole_with_no_read_past_its_end) {
    for (size_t i = 0; i < COUNT_OF(kernel_images); i++)
        assert_located_whole(kernel_images[i]);
    assert_located_whole(SAMPLE("whole-120.cubin"));
    assert_located_whole(SAMPLE("unlinked.cubin"));
    assert_located_whole(SAMPLE("linked-75.cubin"));
}

Test(cubin, every_format_gives_the_same_symbols) {
    for (size_t i = 0; i < COUNT_OF(kernel_images); i++) {
        for (unsigned capability = 80; capability <= 90; capability += 10) {
            AUTO_SYMBOLS symbols = symbols_in_file(kernel_images[i], capability);
            assert_globals(&symbols,
                           " constant_value:4 counter:4 counter_pointer:8& hidden_counter:4");
            cr_assert_eq(symbols.kernel_count, 13);
            cr_assert_str_eq(symbols.kernels[0], "add_through");
            cr_assert(!symbols.has_managed && !symbols.uses_heap);
        }
    }
}

Test(cubin, function_pointers_of_a_whole_program_are_not_addresses) {
    const char *paths[] = {SAMPLE("whole-75.cubin"), SAMPLE("whole-120.cubin"),
                           SAMPLE("whole.ptx")};
    for (size_t i = 0; i < COUNT_OF(paths); i++) {
        AUTO_SYMBOLS symbols = symbols_in_file(paths[i], 90);
        assert_globals(&symbols, SAMPLE_GLOBALS(" table:16"));
        cr_assert_eq(symbols.kernel_count, 1);
        cr_assert(!symbols.takes_function_address && !symbols.uses_heap, "%s", paths[i]);
    }
}

Test(cubin, direct_calls_in_relocatable_code_take_no_address) {
    const char *paths[] = {SAMPLE("unlinked.cubin"), SAMPLE("linked-75.cubin"),
                           SAMPLE("linked-90.cubin")};
    for (size_t i = 0; i < COUNT_OF(paths); i++) {
        AUTO_SYMBOLS symbols = symbols_in_file(paths[i], 90);
        assert_globals(&symbols, SAMPLE_GLOBALS(""));
        cr_assert(!symbols.takes_function_address, "%s", paths[i]);
    }
}

Test(cubin, function_pointers_of_linked_or_debug_code_are_addresses) {
    const char *paths[] = {SAMPLE("pointer-in-data.cubin"), SAMPLE("pointer-in-code.cubin"),
                           SAMPLE("pointer-in-debug.ptx")};
    for (size_t i = 0; i < COUNT_OF(paths); i++) {
        AUTO_SYMBOLS symbols = symbols_in_file(paths[i], 90);
        cr_assert(symbols.takes_function_address, "%s", paths[i]);
    }
}

Test(cubin, the_table_of_nccl_is_neither_state_nor_an_blocker) {
    AUTO_SYMBOLS symbols = symbols_in_file(SAMPLE("nccl.cubin"), 90);
    assert_globals(&symbols, SAMPLE_GLOBALS(""));
    cr_assert(symbols.is_nccl && !symbols.takes_function_address);
}

Test(cubin, managed_variables_are_noticed) {
    AUTO_SYMBOLS symbols = symbols_in_file(SAMPLE("managed.cubin"), 90);
    cr_assert(symbols.has_managed);
}

Test(cubin, device_malloc_is_noticed) {
    AUTO_SYMBOLS in_cubin = symbols_in_file(KERNELS("heap.fatbin"), 90);
    AUTO_SYMBOLS in_ptx = symbols_in_file(KERNELS("heap.fatbin"), 80);
    cr_assert(in_cubin.uses_heap && in_ptx.uses_heap);
}

Test(cubin, numbers_too_large_for_the_header_are_read_from_section_zero) {
    AUTO_FENCED file = fenced_file(SAMPLE("unlinked.cubin"));
    Elf64_Ehdr header;
    memcpy(&header, file.bytes, sizeof header);
    Elf64_Shdr first = {.sh_size = header.e_shnum, .sh_link = header.e_shstrndx};
    header.e_shnum = 0;
    header.e_shstrndx = SHN_XINDEX;
    memcpy(file.bytes, &header, sizeof header);
    memcpy(file.bytes + header.e_shoff, &first, sizeof first);

    AUTO_SYMBOLS symbols = symbols_in(file.bytes, file.size, 90);
    assert_globals(&symbols, SAMPLE_GLOBALS(""));
    const void *bytes;
    size_t size;
    cr_assert(image_locate(file.bytes, &bytes, &size) == 0 && size == file.size);
}
