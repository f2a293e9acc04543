#include "shim/objects/code/global_aliases.h"

#include <inttypes.h>

#include "common/base/util.h"
#include "shim/objects/code/guard_pages.h"

HOT_DATA struct alias_table *_Atomic alias_table;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static int compare_aliases(const void *a, const void *b) {
    uint64_t first = ((const struct alias *)a)->start, second = ((const struct alias *)b)->start;
    return (first > second) - (first < second);
}

void alias_table_finish(struct alias_table *table) {
    if (table->count == 0)
        return;
    qsort(table->aliases, table->count, sizeof *table->aliases, compare_aliases);
    const struct alias *last = &table->aliases[table->count - 1];
    table->low = table->aliases[0].start;
    table->span = last->start + last->size - table->low;
    table->real_low = UINT64_MAX;
    for (const struct alias *alias = table->aliases; alias <= last; alias++) {
        table->real_low = MIN(table->real_low, alias->real);
        table->real_high = MAX(table->real_high, alias->real + alias->size);
        for (uint64_t block = alias->start >> ALIAS_BLOCK_BITS;
             block <= (alias->start + alias->size) >> ALIAS_BLOCK_BITS; block++)
            table->blocks[block / 64 % COUNT_OF(table->blocks)] |= 1ULL << block % 64;
    }
}

/* The last alias that starts at or before the address, or NULL. */
static const struct alias *alias_before(const struct alias_table *table, uint64_t address) {
    size_t low = 0, high = table ? table->count : 0;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (table->aliases[middle].start <= address)
            low = middle + 1;
        else
            high = middle;
    }
    return low ? &table->aliases[low - 1] : NULL;
}

uint64_t alias_table_resolve(const struct alias_table *table, uint64_t address) {
    uint64_t block = address >> ALIAS_BLOCK_BITS;
    if (!(table->blocks[block / 64 % COUNT_OF(table->blocks)] >> block % 64 & 1))
        return address;
    const struct alias *alias = alias_before(table, address);
    /* What lies just past the end is not guarded if it starts a page. */
    if (!alias || address - alias->start > alias->size - (address % PAGE_BYTES == 0))
        return address;
    return alias->real + (address - alias->start);
}

uint64_t to_program_address(uint64_t real) {
    const struct alias_table *table = alias_table;
    bool is_near = table && real >= table->real_low && real <= table->real_high;
    uint64_t just_past = real;
    for (size_t i = 0; is_near && i < table->count; i++) {
        const struct alias *alias = &table->aliases[i];
        if (real - alias->real < alias->size)
            return alias->start + (real - alias->real);
        if (real - alias->real == alias->size)
            just_past = alias->start + alias->size;
    }
    return just_past;
}

void to_program_addresses(void *bytes, size_t size) {
    for (uint64_t *word = bytes; aliases_exist() && size >= sizeof *word;
         size -= sizeof *word, word++)
        *word = to_program_address(*word);
}

void alias_table_relocate(const struct alias_table *table, unsigned char *bytes, size_t size) {
    for (uint64_t word, at = 0; at + sizeof word <= size; at += sizeof word) {
        memcpy(&word, bytes + at, sizeof word);
        word = alias_table_resolve(table, word);
        memcpy(bytes + at, &word, sizeof word);
    }
}

uint64_t alias_choose(uint64_t real, uint64_t size) {
    LOCK_SCOPE(&lock);
    struct alias_table *old = alias_table;
    const struct alias *nearest = alias_before(old, real + size - 1);
    if (!nearest || nearest->start + nearest->size < real)
        return real;

    /* The driver took a range back before it could be guarded. */
    uint64_t stand_in = guard_pages_anywhere(size + 1);
    size_t old_size = sizeof *old + old->count * sizeof *old->aliases;
    struct alias_table *table = stand_in ? malloc(old_size + sizeof *nearest) : NULL;
    if (!table)
        return 0;
    memcpy(table, old, old_size);
    table->aliases[table->count++] = (struct alias){stand_in, size, real};
    table->replaced = old;
    alias_table_finish(table);
    alias_table = table;
    return stand_in;
}

struct alias_table *alias_table_new(size_t capacity) {
    return allocate_apart(sizeof(struct alias_table) + capacity * sizeof(struct alias));
}

static uint64_t unguarded_alias_of(const struct object *global) {
    const struct record *record = &global->record;
    return guard_pages_hold(record->handle, record->global.size) ? 0 : record->handle;
}

/* A range that could not be guarded may still be the driver's, which does no harm. If the program
 * has come to keep its own data there, the address must mean that. */
static uint64_t usable_alias_of(const struct object *global) {
    const struct record *record = &global->record;
    bool taken = unguarded_alias_of(global) && is_host_memory(record->handle, record->global.size);
    return taken ? 0 : record->handle;
}

static uint64_t later_address_of(const struct object *global) {
    const struct record *record = &global->record;
    return record->global.address == record->handle ? 0 : record->global.address;
}

/* Lists each global for which start_of() is not 0. NULL if there is no memory. */
static struct alias_table *list_globals(uint64_t (*start_of)(const struct object *global)) {
    struct alias_table *table = alias_table_new(objects_count(RECORD_GLOBAL));
    if (!table)
        return NULL;
    FOR_EACH_OF(object, RECORD_GLOBAL)
        if (start_of(object))
            table->aliases[table->count++] = (struct alias){
                start_of(object), object->record.global.size, (uintptr_t)object->real};
    alias_table_finish(table);
    return table;
}

/* Guards each run of pages that the table's ranges touch. */
static void guard_all(const struct alias_table *table, bool for_good) {
    for (size_t i = 0; table && i < table->count;) {
        uint64_t start = table->aliases[i].start / PAGE_BYTES * PAGE_BYTES, end = start;
        for (; i < table->count && table->aliases[i].start < end + PAGE_BYTES; i++)
            end = MAX(end, round_up(table->aliases[i].start + table->aliases[i].size, PAGE_BYTES));
        guard_pages_add(start, end - start, for_good);
    }
}

void aliases_guard(void) {
    AUTO_FREE struct alias_table *first = list_globals(unguarded_alias_of);
    AUTO_FREE struct alias_table *later = list_globals(later_address_of);
    guard_all(first, true);
    guard_all(later, false);
}

int aliases_check(void) {
    FOR_EACH_OF(object, RECORD_GLOBAL) {
        const struct record *record = &object->record;
        if (record->global.looked_up && !usable_alias_of(object))
            return fail(OUTCOME_REFUSED,
                        "other memory has taken 0x%" PRIx64 ", the address that the program has "
                        "for the global %.200s",
                        record->handle, record->name);
    }
    return 0;
}

int aliases_rebuild(void) {
    struct alias_table *table = list_globals(usable_alias_of);
    if (!table)
        return fail_memory();
    for (struct alias_table *old = alias_table, *older; old; old = older) {
        older = old->replaced;
        free(old);
    }
    if (table->count == 0)
        free(TAKE(table));
    alias_table = table;
    return 0;
}
