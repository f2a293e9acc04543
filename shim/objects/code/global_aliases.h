/* Globals move in a replay. The program goes on using the address that each had first, its alias,
 * and calls translate it. Old ranges get guard pages, so that nothing else can come to lie there,
 * and a use that we cannot see faults instead of touching the wrong memory. */
#pragma once

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

#include "shim/objects/object.h"

struct alias {
    uint64_t start, size; /* the address just past the end belongs to it too */
    uint64_t real;
};

#define ALIAS_BLOCK_BITS 16

struct alias_table {
    uint64_t low, span; /* all aliases lie within */
    uint64_t real_low, real_high;
    size_t count;
    struct alias_table *replaced;
    uint64_t blocks[64]; /* a bit for each 64 KiB with an alias, wrapping round: saves searches */
    struct alias aliases[];
};

extern struct alias_table *_Atomic alias_table;

static inline bool aliases_exist(void) {
    return alias_table != NULL;
}

/* An empty table, or NULL. */
struct alias_table *alias_table_new(size_t capacity);

/* Sorts the aliases and sets the bounds. */
void alias_table_finish(struct alias_table *table);

/* What the address stands for in the table; itself, if it is no alias. */
uint64_t alias_table_resolve(const struct alias_table *table, uint64_t address);

/* Resolves each aligned word of the bytes in place. */
void alias_table_relocate(const struct alias_table *table, unsigned char *bytes, size_t size);

static inline uint64_t to_driver_address(uint64_t address) {
    const struct alias_table *table = alias_table;
    return table && address - table->low <= table->span ? alias_table_resolve(table, address)
                                                        : address;
}

/* The other way round, for the few answers that hold an address. It is slow within a global. */
uint64_t to_program_address(uint64_t real);
void to_program_addresses(void *bytes, size_t size);

/* The offset of the first word from `from` on that is an alias, or `size` if none is. */
static inline size_t aliases_search(const void *bytes, size_t from, size_t size) {
    const struct alias_table *table = alias_table;
    const uint64_t low = table->low, span = table->span;
    for (uint64_t word; from + sizeof word <= size; from += sizeof word) {
        memcpy(&word, (const char *)bytes + from, sizeof word);
        if (__builtin_expect(word - low <= span, 0) && alias_table_resolve(table, word) != word)
            return from;
    }
    return size;
}

/* The address to give to the program for a global that it has not seen before: the real one, unless
 * that could be taken for an alias. 0 if there is no memory. */
uint64_t alias_choose(uint64_t real, uint64_t size);

/* The rest is for the engine. Guard once the contexts are gone, and rebuild after a replay. */
void aliases_guard(void);

/* Refuses if an address that the program was given can no longer stand for its global. */
int aliases_check(void);

int aliases_rebuild(void);
