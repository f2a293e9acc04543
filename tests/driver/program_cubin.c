/* Initial values and parameter layouts, from a cubin. */
#include "common/module/bounded_read.h"
#include "common/module/cubin.h"
#include "tests/driver/program.h"

#define INFO_SECTION_PREFIX ".nv.info."
#define INFO_FORMAT_SIZED 4
#define INFO_PARAMETER 0x17

/* A kernel's .nv.info section is a run of these, each followed by its data if it is sized. */
struct info_header {
    uint8_t format, attribute;
    uint16_t size;
};

struct parameter_info {
    uint32_t unused;
    uint16_t index, offset;
    uint32_t flags : 18, size : 14;
};

struct reading {
    struct program *program;
    struct cubin cubin;
};

static int read_parameters(const struct cubin *cubin, const Elf64_Shdr *section,
                           struct kernel_code *kernel) {
    struct info_header header;
    for (uint64_t at = 0; at < section->sh_size; at += sizeof header) {
        TRY(bounded_read(cubin->source, section->sh_offset + at, sizeof header, &header));
        if (header.format != INFO_FORMAT_SIZED)
            continue;
        if (header.attribute == INFO_PARAMETER) {
            struct parameter_info info;
            TRY(bounded_read(cubin->source, section->sh_offset + at + sizeof header, sizeof info,
                             &info));
            kernel_set_parameter(kernel, info.index, (struct parameter){info.offset, info.size});
        }
        at += header.size;
    }
    return 0;
}

static int read_kernels(struct program *program, const struct cubin *cubin) {
    for (uint32_t i = 0; i < cubin->section_count; i++) {
        const char *name = cubin_section_name(cubin, i);
        if (strncmp(name, INFO_SECTION_PREFIX, strlen(INFO_SECTION_PREFIX)) != 0)
            continue;
        long kernel = program_find_kernel(program, name + strlen(INFO_SECTION_PREFIX));
        if (kernel >= 0)
            TRY(read_parameters(cubin, &cubin->sections[i], &program->kernels[kernel]));
    }
    return 0;
}

static int read_values(struct program *program, const struct cubin *cubin) {
    for (size_t i = 0; i < cubin->symbol_count; i++) {
        const struct cubin_symbol *symbol = &cubin->symbols[i];
        const Elf64_Shdr *section = &cubin->sections[symbol->section];
        long global = program_find_global(program, symbol->name);
        if (global < 0 || section->sh_type != SHT_PROGBITS || program->values[global].bytes)
            continue;
        TRY(bounded_copy(cubin->source, section->sh_offset + symbol->offset, symbol->size,
                         &program->values[global].bytes));
        program->values[global].size = symbol->size;
    }
    return 0;
}

static int read_fixup(const struct cubin_relocation *relocation, void *context) {
    const struct reading *reading = context;
    long target = program_find_global(reading->program, relocation->symbol->name);
    for (size_t i = 0; target >= 0 && i < reading->cubin.symbol_count; i++) {
        const struct cubin_symbol *holder = &reading->cubin.symbols[i];
        uint64_t offset = relocation->offset - holder->offset;
        if (holder->section != relocation->section || offset >= holder->size)
            continue;
        long global = program_find_global(reading->program, holder->name);
        if (global >= 0)
            program_add_fixup(reading->program,
                              (struct fixup){.global = (size_t)global,
                                             .target = (size_t)target,
                                             .offset = offset,
                                             .addend = (uint64_t)relocation->addend});
    }
    return 0;
}

/* From version 8 of the ABI, the architecture is in the second byte of the flags. */
static unsigned capability_of(const Elf64_Ehdr *header) {
    return (header->e_ident[EI_ABIVERSION] >= 8 ? header->e_flags >> 8 : header->e_flags) & 0xff;
}

static void reading_close(struct reading *reading) {
    cubin_close(&reading->cubin);
}

int program_read_cubin(struct program *program, const struct image_source *code) {
    Elf64_Ehdr header;
    TRY(bounded_read(code, 0, sizeof header, &header));
    program->has_code = capability_of(&header) == CAPABILITY;

    CLEANUP(reading_close) struct reading reading = {.program = program};
    TRY(cubin_open(&reading.cubin, code));
    TRY(read_kernels(program, &reading.cubin));
    TRY(read_values(program, &reading.cubin));
    return cubin_visit_relocations(&reading.cubin, read_fixup, &reading);
}
