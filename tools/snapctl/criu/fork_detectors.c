#include "tools/snapctl/criu/fork_detectors.h"

#include <sys/mman.h>

#include "common/base/failure.h"

/* The numbers of CRIU's mm.proto and vma.proto. */
enum {
    MM_MAPPING = 14,
    MAPPING_START = 1,
    MAPPING_END = 2,
    MAPPING_ADVICE = 9,
};

#define FLAG_BYTES 8
#define DETECTORS_MAX 8 /* the kernel joins the pages of neighbours into one mapping */

static const char zeros[PAGE_BYTES];

/* Programs also keep keys from their children this way, and a copy needs those. So a mapping is
 * left alone if any of its pages holds more than a flag. */
static int clear_mapping(const struct page_map *map, int fd, uint64_t start, uint64_t end) {
    uint64_t offsets[DETECTORS_MAX];
    size_t count = 0;
    for (const struct page_run *run = map->runs; run < map->runs + map->run_count; run++)
        for (uint64_t at = MAX(start, run->address); at < MIN(end, run->address + run->size);
             at += PAGE_BYTES) {
            char page[PAGE_BYTES];
            offsets[count] = run->offset + (at - run->address);
            int error = pread_all(fd, page, sizeof page, offsets[count++]);
            if (error || memcmp(page + FLAG_BYTES, zeros, sizeof page - FLAG_BYTES) != 0)
                return error;
        }
    int error = 0;
    while (count && !error)
        error = pwrite_all(fd, zeros, FLAG_BYTES, offsets[--count]);
    return error;
}

int fork_detectors_clear(struct span mappings, const struct page_map *map, int pages_fd) {
    struct span entry = {0};
    if (mappings.size > IMAGE_HEADER_BYTES)
        (void)protobuf_next_entry(
            &(struct span){mappings.data + IMAGE_HEADER_BYTES, mappings.size - IMAGE_HEADER_BYTES},
            &entry);
    for (struct field field; protobuf_next(&entry, &field);) {
        if (field.id != MM_MAPPING ||
            !(protobuf_find(field.bytes, MAPPING_ADVICE).number >> MADV_WIPEONFORK & 1))
            continue;
        uint64_t start = protobuf_find(field.bytes, MAPPING_START).number;
        uint64_t end = protobuf_find(field.bytes, MAPPING_END).number;
        int error = end - start <= DETECTORS_MAX * PAGE_BYTES
                        ? clear_mapping(map, pages_fd, start, end)
                        : 0;
        if (error)
            return fail_errno(error, "cannot edit the pages of CRIU's image");
    }
    return 0;
}
