/* The ELF tables of a cubin, read with every index and offset checked. */
#pragma once

#include <elf.h>

#include "common/module/image.h"

struct cubin {
    const struct image_source *source;
    Elf64_Shdr *sections;
    size_t section_count;
    struct cubin_symbol *symbols;
    size_t symbol_count;
    char *section_names, *symbol_names;
};

struct cubin_symbol {
    const char *name;
    uint32_t section; /* SHN_UNDEF if it is in none */
    uint8_t type, other;
    uint64_t offset, size;
};

struct cubin_relocation {
    uint32_t section; /* with `offset`, the place that is patched */
    uint64_t offset;
    uint32_t type;
    const struct cubin_symbol *symbol;
    int64_t addend;
};

/* The size of a cubin that is known to be whole. */
uint64_t cubin_size(const void *bytes);

/* Fills a zeroed *cubin, which borrows the source and must be closed even after a failure. */
int cubin_open(struct cubin *cubin, const struct image_source *source);
void cubin_close(struct cubin *cubin);

const char *cubin_section_name(const struct cubin *cubin, uint32_t section);

/* Visits the relocations of what is loaded onto the device, so none of debugging information. */
int cubin_visit_relocations(const struct cubin *cubin,
                            int (*visit)(const struct cubin_relocation *relocation, void *context),
                            void *context);
