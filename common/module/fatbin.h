/* Fatbins: a header, then entries that each hold code for one architecture. */
#pragma once

#include "common/module/code.h"

#define FATBIN_MAGIC 0xba55ed50U
#define FATBIN_WRAPPER_MAGIC 0x466243b1U

/* What the CUDA runtime hands to the driver. */
struct fatbin_wrapper {
    uint32_t magic, version;
    const void *fatbin;
    const void *const *unlinked; /* in version 2: the fatbins it was linked from, then NULL */
};

struct fatbin_header {
    uint32_t magic;
    uint16_t version, header_size;
    uint64_t entries_size;
};

enum {
    FATBIN_KIND_PTX = 1,
    FATBIN_KIND_CUBIN = 2,
};

enum {
    FATBIN_FLAG_LZ4 = 0x2000,
    FATBIN_FLAG_ZSTD = 0x8000,
    FATBIN_FLAG_ONE_ARCHITECTURE = 0x100000, /* as in sm_90a */
    FATBIN_FLAG_ONE_FAMILY = 0x200000,       /* as in sm_100f */
};

struct fatbin_entry {
    uint16_t kind, version;
    uint32_t header_size;
    uint64_t payload_size;    /* with padding */
    uint32_t compressed_size; /* 0 if it is not compressed */
    uint32_t options_offset, code_version, capability, name_offset, name_size;
    uint64_t flags;
    uint64_t obfuscation_key;
    uint64_t plain_size;
};

/* The size that the header at `bytes` gives. */
uint64_t fatbin_size(const void *bytes);

/* Returns 1 if there is a cubin or PTX for the device, 0 if not, or a failure. */
int fatbin_has_code(const struct image_source *source, unsigned capability);

int fatbin_visit_code(const struct image_source *source, unsigned capability, code_visitor *visit,
                      void *context);
