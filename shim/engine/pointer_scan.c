#include "shim/engine/pointer_scan.h"

#include <inttypes.h>

#include "common/base/util.h"
#include "shim/objects/code/global_aliases.h"

#define PIECE_BYTES (8 * MIB)

static int compare_ranges(const void *a, const void *b) {
    const struct watched_range *first = a, *second = b;
    return (first->start > second->end) - (second->start > first->end);
}

int pointer_scan_prepare(const struct globals *globals, struct watch *ret_watch) {
    AUTO_FREE struct alias_table *sorted = alias_table_new(globals->count);
    struct watched_range *ranges = calloc(globals->count + 1, sizeof *ranges);
    *ret_watch = (struct watch){.ranges = ranges};
    if (!sorted || !ranges)
        return fail_memory();
    for (; sorted->count < globals->count; sorted->count++) {
        const struct global_copy *copy = &globals->copies[sorted->count];
        sorted->aliases[sorted->count] =
            (struct alias){.start = copy->address, .size = copy->record->global.size};
    }
    alias_table_finish(sorted);

    size_t count = 0;
    for (size_t i = 0; i < sorted->count; i++) {
        const struct alias *global = &sorted->aliases[i];
        if (count == 0 || global->start > ranges[count - 1].end)
            ranges[count++].start = global->start;
        ranges[count - 1].end = MAX(ranges[count - 1].end, global->start + global->size);
    }
    ret_watch->count = count;
    return 0;
}

/* The first watched address among the bytes, or 0. */
static uint64_t search(const struct watch *watch, const unsigned char *bytes, size_t size) {
    uint64_t low = watch->ranges[0].start, span = watch->ranges[watch->count - 1].end - low;
    for (uint64_t word, at = 0; at + sizeof word <= size; at += sizeof word) {
        memcpy(&word, bytes + at, sizeof word);
        if (word - low <= span && bsearch(&(struct watched_range){word, word}, watch->ranges,
                                          watch->count, sizeof *watch->ranges, compare_ranges))
            return word;
    }
    return 0;
}

static const char *name_of(const struct globals *globals, uint64_t address) {
    const char *name = "";
    for (size_t i = 0; i < globals->count; i++) {
        const struct global_copy *copy = &globals->copies[i];
        if (address - copy->address < copy->record->global.size)
            return copy->record->name;
        if (address - copy->address == copy->record->global.size)
            name = copy->record->name;
    }
    return name;
}

#define STALE "the address of the global %.200s, which would move, is kept in "

int pointer_scan_report(const struct globals *globals, const struct watch *watch,
                        struct reasons *reasons) {
    uint64_t word = 0;
    if (watch->sighting) {
        TRY(DRIVER_CALL(cuMemcpyDtoH_v2, &word, watch->sighting, sizeof word));
        reasons_add(reasons, BLOCKS_REPLAY, STALE "device memory at 0x%" PRIx64,
                    name_of(globals, word), watch->sighting);
    }
    return 0;
}

struct host_scan {
    const struct globals *globals;
    const struct watch *watch;
    struct piece {
        uint64_t block, start, end;
    } * pieces;
    size_t count, capacity;
    uint64_t bytes;
};

static void host_scan_free(struct host_scan *scan) {
    free(scan->pieces);
}

static int list_pieces(struct host_scan *scan) {
    FOR_EACH_WITH(object, RECORD_BIT(REGISTERED) | (scan->watch->count ? RECORD_BIT(PINNED) : 0)) {
        const struct record *block = &object->record;
        uint64_t end = block->handle + block->memory.size;
        scan->bytes += block->memory.size;
        for (uint64_t at = round_up(block->handle, sizeof at); at < end; at += PIECE_BYTES) {
            TRY(array_reserve(&scan->pieces, &scan->capacity, scan->count + 1,
                              sizeof *scan->pieces));
            scan->pieces[scan->count++] =
                (struct piece){block->handle, at, MIN(end, at + PIECE_BYTES)};
        }
    }
    return 0;
}

/* The program's own pages may be gone, or changing, so the kernel does the reading. */
static int search_piece(void *context, size_t index) {
    const struct host_scan *scan = context;
    const struct piece *piece = &scan->pieces[index];
    unsigned char bytes[CHUNK_SIZE];
    for (uint64_t at = piece->start; at < piece->end; at += sizeof bytes) {
        size_t size = MIN(sizeof bytes, piece->end - at);
        if (!read_if_mapped(bytes, at, size))
            return fail(OUTCOME_REFUSED, "registered host memory at 0x%" PRIx64 " cannot be read",
                        piece->block);
        uint64_t word = scan->watch->count ? search(scan->watch, bytes, size) : 0;
        if (word)
            return fail(OUTCOME_REFUSED, STALE "pinned memory at 0x%" PRIx64,
                        name_of(scan->globals, word), piece->block);
    }
    return 0;
}

void pointer_scan_host(const struct globals *globals, const struct watch *watch,
                       struct reasons *reasons) {
    /* One that its declaration says is an address can be relocated with certainty. */
    for (size_t i = 0; i < globals->count; i++) {
        const struct record *record = globals->copies[i].record;
        uint64_t word = record->global.holds_address
                            ? 0
                            : search(watch, globals->copies[i].bytes, record->global.size);
        if (word)
            reasons_add(reasons, BLOCKS_REPLAY, STALE "the global %.200s", name_of(globals, word),
                        record->name);
    }
    CLEANUP(host_scan_free) struct host_scan scan = {.globals = globals, .watch = watch};
    int result = list_pieces(&scan);
    if (result == 0)
        result = run_each(scan.count, worker_count(howmany(scan.bytes, PIECE_BYTES)), search_piece,
                          &scan);
    if (result < 0)
        reasons_add(reasons, BLOCKS_REPLAY, "%s", failure_text());
}
