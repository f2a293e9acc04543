#include "tests/unit/module/fixture.h"

#define HEAD ".version 7.0\n.target sm_75\n.address_size 64\n"

static struct image_symbols symbols_in_text(const char *text) {
    AUTO_FENCED copy = fenced_copy(text, strlen(text));
    return symbols_in(copy.bytes, copy.size, 90);
}

static void assert_declares(const char *text, const char *expected) {
    AUTO_SYMBOLS symbols = symbols_in_text(text);
    assert_globals(&symbols, expected);
}

static void assert_text_refused(const char *text, const char *words) {
    assert_refused(text, strlen(text), words);
}

Test(ptx, comments_and_strings_declare_nothing) {
    assert_declares("/* first */ // second\n" HEAD "// .global .u32 a;\n"
                    "/* .global .u32 b;\n*/ .file 1 \"/x/.global .u32 c;//*\"\n"
                    ".global /* inside */ .u32 real; /* unfinished",
                    " real:4");
}

Test(ptx, sizes_follow_type_lanes_and_bounds) {
    assert_declares(HEAD ".visible .global .align 16 .v4 .f32 a;\n"
                         ".const.b8 b[0x10];\n"
                         ".weak .global .u16 c[3][5];\n"
                         ".global .f16x2 d;\n"
                         ".global .u32 e[] = {1, 2};\n"
                         ".global .u32 f[2 * 4];\n",
                    " a:16 b:16 c:30 d:4 e:0 f:0");
}

Test(ptx, one_declaration_may_have_several_names) {
    assert_declares(HEAD ".global .u64 a[2] = {1, 2}, b = generic(a) + 8, c;", " a:16 b:8& c:8");
}

Test(ptx, only_addresses_of_variables_count_as_addresses) {
    assert_declares(HEAD ".func (.param .b32 result) f(.param .b32 x);\n"
                         ".global .f32 a = 0f3F800000, b = 1.5e3;\n"
                         ".global .u64 c[1] = {f};\n"
                         ".global .u8 d[2] = {0xFF(generic(a)), 0xFF00(generic(a))};\n",
                    " a:4 b:4 c:8 d:2&");
}

Test(ptx, what_has_no_global_memory_of_its_own_is_left_out) {
    AUTO_SYMBOLS symbols =
        symbols_in_text(HEAD ".extern .global .u32 elsewhere;\n"
                             ".extern .shared .b8 dynamic[];\n"
                             ".global .texref texture;\n"
                             ".extern .entry other(.param .u32 x);\n"
                             ".entry k(.param .u64 .ptr .global .align 8 p) {\n"
                             "  .const .u32 local_table[2] = {1, 2};\n"
                             "  .reg .u32 r; ld.global.u32 r, [p]; ld .global .u32 r, [p];\n"
                             "  { ld.global.L1::evict_last.u32 r, [p]; }\n"
                             "}\n"
                             ".global .u32 after;\n");
    assert_globals(&symbols, " after:4");
    cr_assert_eq(symbols.kernel_count, 1);
    cr_assert_str_eq(symbols.kernels[0], "k");
}

Test(ptx, managed_variables_are_noticed) {
    AUTO_SYMBOLS symbols = symbols_in_text(HEAD ".global .attribute(.managed) .align 4 .u32 m;");
    assert_globals(&symbols, " m:4");
    cr_assert(symbols.has_managed);
}

Test(ptx, only_the_driver_s_own_functions_use_the_heap) {
    AUTO_SYMBOLS own = symbols_in_text(HEAD ".func free() { ret; } .extern .func freeze();");
    AUTO_SYMBOLS nested = symbols_in_text(HEAD ".extern .func (.param .b32 r) __cudaCDP2Launch();");
    cr_assert(!own.uses_heap && nested.uses_heap);
}

Test(ptx, variables_that_the_driver_cannot_find_by_name_are_refused) {
    assert_text_refused(HEAD ".entry k() { here: .global .u32 inner; ret; }", "inner");
    assert_text_refused(HEAD ".global .u32 many<4>;", "many<>");
}

Test(ptx, unfinished_text_is_refused) {
    assert_text_refused(HEAD ".entry k() {", "function has no end");
    assert_text_refused(HEAD ".global .u32 a = {1,", "declaration has no end");
    assert_text_refused("int main() {}", "not a cubin, a fatbin or PTX");
}

Test(ptx, the_shortest_text_is_not_overrun) {
    AUTO_FENCED text = fenced_copy("", 1);
    const void *bytes;
    size_t size;
    cr_assert_eq(image_locate(text.bytes, &bytes, &size), -OUTCOME_REFUSED);
}
