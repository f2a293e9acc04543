#include <criterion/criterion.h>

#include "common/base/failure.h"
#include "common/base/util.h"
#include "common/object_log/records.h"

static char name[] = "counter";
static struct record records[] = {
    {.type = RECORD_CONTEXT, .handle = UINT64_MAX, .context = {.primary = 1, .retains = 3}},
    {.type = RECORD_STREAM, .handle = 9, .owner = 1, .stream.priority = -5},
    {.type = RECORD_MODULE, .handle = 7, .owner = 1, .content = {100, {1, 2}}},
    {.type = RECORD_GLOBAL, .owner = 3, .global.size = 4, .name = name, .content = {4, {3, 4}}},
    {.type = RECORD_REGION, .handle = GIB, .memory.size = 2 * MIB, .content.size = CHUNK_SIZE},
    {.type = RECORD_ALLOCATION, .handle = GIB + 512, .owner = 1, .source = 5, .memory.size = 8},
};

static int round_trip(size_t bytes_cut, struct log *ret_log) {
    struct log_writer writer = {0};
    for (size_t i = 0; i < COUNT_OF(records); i++)
        cr_assert_eq(log_append(&writer, &records[i]), 0);
    int result = log_parse(writer.bytes, writer.size - bytes_cut, ret_log);
    free(writer.bytes);
    return result;
}

Test(log, records_come_back_as_they_were) {
    struct log log;
    cr_assert_eq(round_trip(0, &log), 0, "%s", failure_text());
    cr_assert_eq(log.count, COUNT_OF(records));
    for (size_t i = 0; i < log.count; i++) {
        const struct record *got = &log.records[i], *wanted = &records[i];
        cr_assert(got->type == wanted->type && got->handle == wanted->handle);
        cr_assert(got->owner == wanted->owner && got->source == wanted->source);
        cr_assert_arr_eq(got->words, wanted->words, sizeof got->words);
        cr_assert_arr_eq(&got->content, &wanted->content, sizeof got->content);
    }
    cr_assert_str_eq(log.records[3].name, name);
    log_free(&log);
}

Test(log, a_cut_record_is_damage) {
    cr_assert_eq(round_trip(1, &(struct log){0}), -OUTCOME_DAMAGED);
}

Test(log, an_owner_of_the_wrong_type_is_damage) {
    records[3].owner = 2;
    cr_assert_eq(round_trip(0, &(struct log){0}), -OUTCOME_DAMAGED);
}

Test(log, an_owner_that_comes_later_is_damage) {
    records[1].owner = 3;
    cr_assert_eq(round_trip(0, &(struct log){0}), -OUTCOME_DAMAGED);
}

Test(log, an_allocation_that_leaves_its_region_is_damage) {
    records[5].memory.size = CHUNK_SIZE;
    cr_assert_eq(round_trip(0, &(struct log){0}), -OUTCOME_DAMAGED);
}

Test(log, a_newer_type_is_refused) {
    records[1].type = RECORD_TYPE_END;
    cr_assert_eq(round_trip(0, &(struct log){0}), -OUTCOME_REFUSED);
}
