#include "common/module/fatbin.h"

#include <lz4.h>
#include <zstd.h>

#include "common/base/util.h"
#include "common/module/bounded_read.h"

#define PLAIN_SIZE_MAX LZ4_MAX_INPUT_SIZE

/* Among the entries that suit a device, the driver takes one of the highest rank. */
enum {
    RANK_UNSUITED = 0,
    RANK_UNKNOWN_KIND = 1,
    RANK_PTX = 1 << 16, /* these two are added to the entry's capability */
    RANK_CUBIN = 2 << 16,
};

struct walk {
    struct image_source rest;
    struct fatbin_entry entry;
    struct image_source payload;
};

uint64_t fatbin_size(const void *bytes) {
    struct fatbin_header header;
    memcpy(&header, bytes, sizeof header);
    return header.header_size + header.entries_size;
}

static int walk_start(const struct image_source *source, struct walk *walk) {
    struct fatbin_header header;
    TRY(bounded_read(source, 0, sizeof header, &header));
    if (header.version != 1)
        return fail(OUTCOME_REFUSED, "a fatbin has the unknown version %u", header.version);
    return bounded_slice(source, header.header_size, header.entries_size, &walk->rest);
}

static int walk_step(struct walk *walk) {
    struct fatbin_entry *entry = &walk->entry;
    TRY(bounded_read(&walk->rest, 0, sizeof *entry, entry));
    if (entry->header_size < sizeof *entry)
        return fail_malformed("a fatbin entry's header is too short");
    TRY(bounded_slice(&walk->rest, entry->header_size, entry->payload_size, &walk->payload));
    uint64_t size = entry->header_size + entry->payload_size;
    return bounded_slice(&walk->rest, size, walk->rest.size - size, &walk->rest);
}

static bool suits(const struct fatbin_entry *entry, unsigned capability) {
    if (entry->flags & FATBIN_FLAG_ONE_ARCHITECTURE)
        return entry->capability == capability;
    bool family_only = entry->kind == FATBIN_KIND_CUBIN || entry->flags & FATBIN_FLAG_ONE_FAMILY;
    return entry->capability <= capability &&
           (!family_only || entry->capability / 10 == capability / 10);
}

static bool ptx_is_forced(void) {
    const char *value = getenv("CUDA_FORCE_PTX_JIT");
    return value && strtol(value, NULL, 10) != 0;
}

static unsigned rank_of(const struct fatbin_entry *entry, unsigned capability) {
    if (!suits(entry, capability))
        return RANK_UNSUITED;
    if (entry->kind == FATBIN_KIND_PTX)
        return RANK_PTX + entry->capability;
    if (entry->kind == FATBIN_KIND_CUBIN)
        return ptx_is_forced() ? RANK_UNSUITED : RANK_CUBIN + entry->capability;
    return RANK_UNKNOWN_KIND;
}

static int find_best_rank(const struct image_source *source, unsigned capability,
                          unsigned *ret_rank) {
    struct walk walk;
    TRY(walk_start(source, &walk));
    unsigned best = RANK_UNSUITED;
    while (walk.rest.size) {
        TRY(walk_step(&walk));
        best = MAX(best, rank_of(&walk.entry, capability));
    }
    if (best == RANK_UNKNOWN_KIND)
        return fail(OUTCOME_REFUSED,
                    "a fatbin's only code for this GPU is neither a cubin nor PTX");
    *ret_rank = best;
    return 0;
}

static int decompress(const struct walk *walk, char *plain) {
    const struct fatbin_entry *entry = &walk->entry;
    AUTO_FREE char *packed = NULL;
    TRY(bounded_copy(&walk->payload, 0, entry->compressed_size, &packed));

    size_t size;
    if (entry->flags & FATBIN_FLAG_ZSTD)
        size = ZSTD_decompress(plain, entry->plain_size, packed, entry->compressed_size);
    else if (entry->flags & FATBIN_FLAG_LZ4)
        size = (size_t)LZ4_decompress_safe(packed, plain, (int)entry->compressed_size,
                                           (int)entry->plain_size);
    else
        return fail(OUTCOME_REFUSED, "a fatbin is compressed with neither LZ4 nor zstd");
    return size == entry->plain_size ? 0 : fail_malformed("a fatbin entry does not decompress");
}

static int visit_entry(const struct walk *walk, code_visitor *visit, void *context) {
    const struct fatbin_entry *entry = &walk->entry;
    enum image_format format = entry->kind == FATBIN_KIND_PTX ? FORMAT_PTX : FORMAT_CUBIN;
    if (entry->obfuscation_key)
        return fail(OUTCOME_REFUSED, "a fatbin's code is obfuscated");
    if (!entry->compressed_size)
        return visit(format, &walk->payload, context);

    if (!entry->plain_size || MAX(entry->plain_size, entry->compressed_size) > PLAIN_SIZE_MAX)
        return fail_malformed("a fatbin entry's size is out of range");
    AUTO_FREE char *plain = malloc(entry->plain_size);
    if (!plain)
        return fail_memory();
    TRY(decompress(walk, plain));
    struct image_source code = source_in_memory(plain, entry->plain_size);
    return visit(format, &code, context);
}

int fatbin_has_code(const struct image_source *source, unsigned capability) {
    unsigned best;
    TRY(find_best_rank(source, capability, &best));
    return best != RANK_UNSUITED;
}

int fatbin_visit_code(const struct image_source *source, unsigned capability, code_visitor *visit,
                      void *context) {
    unsigned best;
    TRY(find_best_rank(source, capability, &best));
    struct walk walk;
    TRY(walk_start(source, &walk));
    while (best != RANK_UNSUITED && walk.rest.size) {
        TRY(walk_step(&walk));
        if (rank_of(&walk.entry, capability) == best)
            TRY(visit_entry(&walk, visit, context));
    }
    return 0;
}
