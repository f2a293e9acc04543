/* What a cubin's symbols and relocations say about its state on the device. */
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

struct parser {
    struct symbols_builder *builder;
    struct cubin cubin;
    const struct cubin_symbol *nccl_table;
    struct place *addresses; /* where the loader writes the address of data into a variable */
    size_t address_count, address_capacity;
};

static void parser_free(struct parser *parser) {
    cubin_close(&parser->cubin);
    free(parser->addresses);
}

/* The other constant banks hold kernel parameters and the compiler's own tables. */
static bool holds_variables(const struct cubin *cubin, uint32_t section) {
    const char *name = cubin_section_name(cubin, section);
    return text_starts_with(name, ".nv.global") || strcmp(name, ".nv.constant3") == 0;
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
    struct parser *parser = context;
    const struct cubin_symbol *symbol = relocation->symbol;
    const struct cubin_symbol *table = parser->nccl_table;

    if (table && relocation->section == table->section &&
        relocation->offset - table->offset < table->size)
        return 0;
    if (symbol->section == SHN_UNDEF && symbol->type == STT_FUNC) {
        symbols_add_call(parser->builder, symbol->name, strlen(symbol->name));
    } else if (holds_code(&parser->cubin, symbol->section)) {
        parser->builder->symbols.takes_function_address |= !is_call_or_return(relocation);
    } else if (holds_variables(&parser->cubin, relocation->section)) {
        TRY(array_reserve(&parser->addresses, &parser->address_capacity, parser->address_count + 1,
                          sizeof *parser->addresses));
        parser->addresses[parser->address_count++] =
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

static int read_symbol(struct parser *parser, const struct cubin_symbol *symbol) {
    if (symbol->section == SHN_UNDEF || symbol == parser->nccl_table)
        return 0;
    if (symbol->type == STT_FUNC && symbol->other & STO_CUDA_ENTRY)
        return symbols_add_kernel(parser->builder, symbol->name, strlen(symbol->name));
    if ((symbol->type != STT_OBJECT && symbol->type != STT_CUDA_OBJECT) ||
        !holds_variables(&parser->cubin, symbol->section))
        return 0;

    parser->builder->symbols.has_managed |= (symbol->other & STO_CUDA_MANAGED) != 0;
    bool holds_address =
        parser->addresses && bsearch(symbol, parser->addresses, parser->address_count,
                                     sizeof *parser->addresses, compare_symbol_to_place);
    return symbols_add_global(parser->builder, symbol->name, strlen(symbol->name), symbol->size,
                              holds_address);
}

int symbols_add_cubin(struct symbols_builder *builder, const struct image_source *code) {
    CLEANUP(parser_free) struct parser parser = {.builder = builder};
    TRY(cubin_open(&parser.cubin, code));
    for (size_t i = 0; i < parser.cubin.symbol_count; i++)
        if (strcmp(parser.cubin.symbols[i].name, NCCL_TABLE) == 0)
            parser.nccl_table = &parser.cubin.symbols[i];
    builder->symbols.is_nccl |= parser.nccl_table != NULL;
    TRY(cubin_visit_relocations(&parser.cubin, read_relocation, &parser));
    if (parser.addresses)
        qsort(parser.addresses, parser.address_count, sizeof *parser.addresses, compare_places);
    for (size_t i = 0; i < parser.cubin.symbol_count; i++)
        TRY(read_symbol(&parser, &parser.cubin.symbols[i]));
    return 0;
}
