/* What a cubin's symbols and relocations say about its state on the device. */
#include <string.h>

#include "common/base/failure.h"
#include "common/base/util.h"
#include "common/module/cubin.h"
#include "common/module/symbols.h"

#define STT_CUDA_OBJECT 13
#define STO_CUDA_MANAGED 0x04
#define STO_CUDA_ENTRY 0x10

/* The relocations that patch the target of a call instruction: up to sm_89, and from sm_90. */
#define R_CUDA_ABS47_34 0x3a
#define R_CUDA_ABS55_16_34 0x4b

/* NCCL's kernels call through this constant table, and never copy from it. Each load fills it in,
 * so it is not state, and its addresses go nowhere else. */
#define NCCL_TABLE "ncclDevFuncTable"

struct place {
    uint32_t section;
    uint64_t offset;
};

struct reading {
    struct gathered *gathered;
    struct cubin cubin;
    const struct cubin_symbol *nccl_table;
    struct place *addresses; /* where the loader writes the address of data into a variable */
    size_t address_count, address_capacity;
};

static void reading_free(struct reading *reading) {
    cubin_close(&reading->cubin);
    free(reading->addresses);
}

/* The other constant banks hold kernel parameters and the compiler's own tables. */
static bool holds_variables(const struct cubin *cubin, uint32_t section) {
    const char *name = cubin_section_name(cubin, section);
    return strncmp(name, ".nv.global", strlen(".nv.global")) == 0 ||
           strcmp(name, ".nv.constant3") == 0;
}

static bool holds_code(const struct cubin *cubin, uint32_t section) {
    return cubin->sections[section].sh_flags & SHF_EXECINSTR;
}

/* A caller passes its return address as an offset from its own start. */
static bool is_call_or_return(const struct cubin_relocation *relocation) {
    return relocation->type == R_CUDA_ABS47_34 || relocation->type == R_CUDA_ABS55_16_34 ||
           (relocation->symbol->section == relocation->section && relocation->addend != 0);
}

static int read_relocation(const struct cubin_relocation *relocation, void *context) {
    struct reading *reading = context;
    const struct cubin_symbol *symbol = relocation->symbol;
    const struct cubin_symbol *table = reading->nccl_table;

    if (table && relocation->section == table->section &&
        relocation->offset - table->offset < table->size)
        return 0;
    if (symbol->section == SHN_UNDEF && symbol->type == STT_FUNC) {
        gather_call(reading->gathered, symbol->name, strlen(symbol->name));
    } else if (holds_code(&reading->cubin, symbol->section)) {
        reading->gathered->symbols.takes_function_address |= !is_call_or_return(relocation);
    } else if (holds_variables(&reading->cubin, relocation->section)) {
        TRY(array_reserve(&reading->addresses, &reading->address_capacity,
                          reading->address_count + 1, sizeof *reading->addresses));
        reading->addresses[reading->address_count++] =
            (struct place){relocation->section, relocation->offset};
    }
    return 0;
}

static int compare_places(const void *left_place, const void *right_place) {
    const struct place *left = left_place, *right = right_place;
    if (left->section != right->section)
        return left->section < right->section ? -1 : 1;
    return (left->offset > right->offset) - (left->offset < right->offset);
}

/* Any place inside the symbol compares equal to it. */
static int compare_symbol_to_place(const void *key, const void *item) {
    const struct cubin_symbol *symbol = key;
    const struct place *place = item;
    int order = compare_places(&(struct place){symbol->section, symbol->offset}, place);
    bool inside = order < 0 && symbol->section == place->section &&
                  place->offset - symbol->offset < symbol->size;
    return inside ? 0 : order;
}

static int read_symbol(struct reading *reading, const struct cubin_symbol *symbol) {
    if (symbol->section == SHN_UNDEF || symbol == reading->nccl_table)
        return 0;
    if (symbol->type == STT_FUNC && symbol->other & STO_CUDA_ENTRY)
        return gather_kernel(reading->gathered, symbol->name, strlen(symbol->name));
    if ((symbol->type != STT_OBJECT && symbol->type != STT_CUDA_OBJECT) ||
        !holds_variables(&reading->cubin, symbol->section))
        return 0;

    reading->gathered->symbols.has_managed |= (symbol->other & STO_CUDA_MANAGED) != 0;
    bool holds_address =
        reading->addresses && bsearch(symbol, reading->addresses, reading->address_count,
                                      sizeof *reading->addresses, compare_symbol_to_place);
    return gather_global(reading->gathered, symbol->name, strlen(symbol->name), symbol->size,
                         holds_address);
}

int gather_cubin(struct gathered *gathered, const struct image_source *code) {
    CLEANUP(reading_free) struct reading reading = {.gathered = gathered};
    TRY(cubin_open(&reading.cubin, code));
    for (size_t i = 0; i < reading.cubin.symbol_count; i++)
        if (strcmp(reading.cubin.symbols[i].name, NCCL_TABLE) == 0)
            reading.nccl_table = &reading.cubin.symbols[i];
    gathered->symbols.is_nccl |= reading.nccl_table != NULL;
    TRY(cubin_visit_relocations(&reading.cubin, read_relocation, &reading));
    if (reading.addresses)
        qsort(reading.addresses, reading.address_count, sizeof *reading.addresses, compare_places);
    for (size_t i = 0; i < reading.cubin.symbol_count; i++)
        TRY(read_symbol(&reading, &reading.cubin.symbols[i]));
    return 0;
}
