#include "shim/objects/code/guard_pages.h"

#include <sys/mman.h>

#include "common/base/util.h"

#define TEMPORARY_GUARDS 1024

struct guard {
    uint64_t start, size;
};

static struct guard temporary[TEMPORARY_GUARDS], *permanent;
static size_t temporary_count, permanent_count, permanent_capacity;

static uint64_t map_nothing(uint64_t address, uint64_t size, int flags) {
    void *mapped = mmap((void *)address, size, PROT_NONE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | flags, -1, 0);
    return mapped == MAP_FAILED ? 0 : (uintptr_t)mapped;
}

uint64_t guard_pages_anywhere(uint64_t size) {
    return map_nothing(0, size, 0);
}

static void keep(struct guard guard, bool for_good) {
    if (for_good) {
        if (array_reserve(&permanent, &permanent_capacity, permanent_count + 1,
                          sizeof *permanent) == 0)
            permanent[permanent_count++] = guard;
        return;
    }
    struct guard *oldest = &temporary[temporary_count++ % TEMPORARY_GUARDS];
    if (oldest->size)
        (void)munmap((void *)oldest->start, oldest->size);
    *oldest = guard;
}

void guard_pages_add(uint64_t start, uint64_t size, bool for_good) {
    uint64_t mapped = map_nothing(start, size, MAP_FIXED_NOREPLACE);
    if (mapped) {
        /* Kernels before 4.17 take the address for a hint. */
        keep((struct guard){mapped, size}, for_good && mapped == start);
    } else if (size > PAGE_BYTES) {
        /* A part of it is taken, perhaps by an earlier guard. */
        uint64_t half = size / PAGE_BYTES / 2 * PAGE_BYTES;
        guard_pages_add(start, half, for_good);
        guard_pages_add(start + half, size - half, for_good);
    }
}

bool guard_pages_hold(uint64_t start, uint64_t size) {
    for (uint64_t end = start + size; start < end;) {
        size_t i = 0;
        while (i < permanent_count && start - permanent[i].start >= permanent[i].size)
            i++;
        if (i == permanent_count)
            return false;
        start = permanent[i].start + permanent[i].size;
    }
    return true;
}

bool is_host_memory(uint64_t start, uint64_t size) {
    char byte;
    return read_if_mapped(&byte, start, 1) || read_if_mapped(&byte, start + size - 1, 1);
}
