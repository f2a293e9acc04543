#include <criterion/criterion.h>

#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/table.h"
#include "tools/snapctl/client/report.h"

Test(text, what_could_drive_a_terminal_is_spelled_out) {
    static const char *const cases[][2] = {
        {"naïve 模型 🙂", "naïve 模型 🙂"},
        {"a\033[2J\n\x7f", "a\\x1b[2J\\x0a\\x7f"},
        {"\xc2\x9b", "\\xc2\\x9b"},
        {"\xc0\xaf\xff", "\\xc0\\xaf\\xff"},
        {"\xed\xa0\x80", "\\xed\\xa0\\x80"},
        {"cut \xe6\xa8", "cut \\xe6\\xa8"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        AUTO_FREE char *printable = text_printable(cases[i][0]);
        cr_expect_str_eq(printable, cases[i][1]);
    }
}

Test(text, any_bytes_make_a_json_string_and_valid_ones_stay) {
    unsigned seed = 1;
    for (int round = 0; round < 20000; round++) {
        char bytes[6] = "";
        for (size_t i = 0; i < 5; i++)
            bytes[i] = (char)(rand_r(&seed) % 160 + 96);
        AUTO_JSON json_t *ours = json_text(bytes);
        AUTO_JSON json_t *as_is = json_string(bytes); /* NULL unless jansson finds it valid */
        if (!json_is_string(ours) || (as_is && !json_equal(ours, as_is)))
            cr_assert_fail("round %d", round);
    }
}

Test(text, durations_keep_a_useful_precision) {
    cr_expect_str_eq(duration_text(420000).text, "0.4 ms");
    cr_expect_str_eq(duration_text(31 * NS_PER_MS).text, "31 ms");
    cr_expect_str_eq(duration_text(NS_PER_S - 1).text, "1.00 s");
}

static void expect_printed(struct table *table, const char *expected) {
    AUTO_FREE char *text = NULL;
    size_t size;
    FILE *file = open_memstream(&text, &size);
    table_print(table, file);
    cr_assert_eq(fclose(file), 0);
    cr_expect_str_eq(text, expected);
}

Test(table, columns_align_by_their_width_on_screen) {
    output_start(false);
    struct table table = {.layout = "<><"};
    table_row(&table, "模型", "1", "a");
    table_row(&table, "\t.", "100");
    expect_printed(&table, "模型     1  a\n\\x09.  100\n");
}

Test(table, rows_past_the_limit_are_counted) {
    struct table table = {.layout = "<", .indent = 1, .limit = 1};
    for (int i = 0; i < 3; i++)
        table_row(&table, "a");
    expect_printed(&table, " a\n ... and 2 more; --json lists them all\n");
}

Test(report, a_jobs_document_is_the_first_with_the_bytes_summed) {
    json_t *documents =
        json_pack("[{sisi}{sisi}]", "pid", 1, "device_bytes", 10, "pid", 2, "device_bytes", 5);
    AUTO_JSON json_t *expected =
        json_pack("{sisiso}", "pid", 1, "device_bytes", 15, "processes", json_deep_copy(documents));
    AUTO_JSON json_t *combined = report_combine(documents);
    cr_expect(json_equal(combined, expected));
}
