#include "shim/objects/aliases.h"

#include <sys/mman.h>

#include "common/base/util.h"

#define PASSING_FENCES 1024

struct alias_table *_Atomic alias_table;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* A range that holds a first address is fenced for good. Only the latest of the others are, so that
 * a process can suspend any number of times. */
static struct fence {
    void *start;
    size_t size;
} passing_fences[PASSING_FENCES];
static size_t passing_fence_count;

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
    const struct alias *alias = alias_before(table, address);
    /* What lies just past the end is not fenced if it starts a page. */
    if (!alias || address - alias->start > alias->size - (address % PAGE_BYTES == 0))
        return address;
    return alias->real + (address - alias->start);
}

static void *map_nothing(uint64_t address, size_t size, int flags) {
    return mmap((void *)address, size, PROT_NONE,
                MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | flags, -1, 0);
}

uint64_t alias_choose(uint64_t real, uint64_t size) {
    LOCK_SCOPE(&lock);
    struct alias_table *old = alias_table;
    const struct alias *nearest = alias_before(old, real + size - 1);
    if (!nearest || nearest->start + nearest->size < real)
        return real;

    /* The driver took a range back before it could be fenced. */
    void *stand_in = map_nothing(0, size + 1, 0);
    size_t old_size = sizeof *old + old->count * sizeof *old->aliases;
    struct alias_table *table = stand_in == MAP_FAILED ? NULL : malloc(old_size + sizeof *nearest);
    if (!table)
        return 0;
    memcpy(table, old, old_size);
    table->aliases[table->count++] = (struct alias){(uintptr_t)stand_in, size, real};
    table->replaced = old;
    alias_table_finish(table);
    alias_table = table;
    return (uintptr_t)stand_in;
}

struct alias_table *alias_table_new(size_t capacity) {
    return calloc(1, sizeof(struct alias_table) + capacity * sizeof(struct alias));
}

static uint64_t alias_of(const struct object *global) {
    return global->record.handle;
}

/* A global's `used` says that its alias is fenced. */
static uint64_t unfenced_alias_of(const struct object *global) {
    return global->used ? 0 : alias_of(global);
}

static uint64_t later_address_of(const struct object *global) {
    return global->record.global.address == alias_of(global) ? 0 : global->record.global.address;
}

/* Lists each global for which start_of() is not 0. NULL if there is no memory. */
static struct alias_table *list_globals(uint64_t (*start_of)(const struct object *global)) {
    struct alias_table *table = alias_table_new(objects_count(RECORD_GLOBAL));
    if (!table)
        return NULL;
    FOR_EACH_OBJECT(object)
        if (object->record.type == RECORD_GLOBAL && start_of(object))
            table->aliases[table->count++] = (struct alias){
                start_of(object), object->record.global.size, (uintptr_t)object->real};
    alias_table_finish(table);
    return table;
}

static void fence(uint64_t start, size_t size, bool for_good) {
    void *mapped = map_nothing(start, size, MAP_FIXED_NOREPLACE);
    if (mapped == MAP_FAILED && size > PAGE_BYTES) {
        /* A part of it is taken, perhaps by an earlier fence. */
        size_t half = size / PAGE_BYTES / 2 * PAGE_BYTES;
        fence(start, half, for_good);
        fence(start + half, size - half, for_good);
    }
    if (mapped == MAP_FAILED || (for_good && mapped == (void *)start))
        return;
    struct fence *slot = &passing_fences[passing_fence_count++ % PASSING_FENCES];
    if (slot->start)
        (void)munmap(slot->start, slot->size);
    *slot = (struct fence){mapped, size};
}

/* Fences each run of pages that the table's ranges touch. */
static void fence_all(const struct alias_table *table, bool for_good) {
    for (size_t i = 0; table && i < table->count;) {
        uint64_t start = table->aliases[i].start / PAGE_BYTES * PAGE_BYTES, end = start;
        for (; i < table->count && table->aliases[i].start < end + PAGE_BYTES; i++)
            end = MAX(end, round_up(table->aliases[i].start + table->aliases[i].size, PAGE_BYTES));
        fence(start, end - start, for_good);
    }
}

void aliases_fence(void) {
    AUTO_FREE struct alias_table *first = list_globals(unfenced_alias_of);
    AUTO_FREE struct alias_table *later = list_globals(later_address_of);
    fence_all(first, true);
    fence_all(later, false);
    FOR_EACH_OBJECT(object)
        if (object->record.type == RECORD_GLOBAL)
            object->used = first != NULL;
}

int aliases_rebuild(void) {
    struct alias_table *table = list_globals(alias_of);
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
