#include "common/module/cubin.h"

#include "common/base/util.h"
#include "common/module/bounded_read.h"

/* A number too large for the file header is kept in section 0. */
static uint64_t count_sections(const Elf64_Ehdr *header, const Elf64_Shdr *first) {
    return header->e_shnum ? header->e_shnum : first->sh_size;
}

static Elf64_Shdr section_at(const void *bytes, const Elf64_Ehdr *header, uint64_t index) {
    Elf64_Shdr section;
    memcpy(&section, (const char *)bytes + header->e_shoff + index * sizeof section,
           sizeof section);
    return section;
}

uint64_t cubin_size(const void *bytes) {
    Elf64_Ehdr header;
    memcpy(&header, bytes, sizeof header);
    Elf64_Shdr first = section_at(bytes, &header, 0);
    uint64_t count = count_sections(&header, &first);
    uint64_t size = MAX(header.e_shoff + count * sizeof first,
                        header.e_phoff + (uint64_t)header.e_phnum * header.e_phentsize);

    /* Some of CUDA's own section types take no space in the file, so only the standard ones count.
     * NVIDIA's tools put both tables after all the sections anyway. */
    for (uint64_t i = 1; i < count; i++) {
        Elf64_Shdr section = section_at(bytes, &header, i);
        if (section.sh_type != SHT_NOBITS && section.sh_type < SHT_LOPROC)
            size = MAX(size, section.sh_offset + section.sh_size);
    }
    return size;
}

static int copy_section(const struct cubin *cubin, uint64_t index, void *ret_pointer) {
    if (index >= cubin->section_count)
        return fail_malformed("a section is missing");
    const Elf64_Shdr *section = &cubin->sections[index];
    return bounded_copy(cubin->source, section->sh_offset, section->sh_size, ret_pointer);
}

static int read_sections(struct cubin *cubin) {
    Elf64_Ehdr header;
    Elf64_Shdr first;
    TRY(bounded_read(cubin->source, 0, sizeof header, &header));
    if (memcmp(header.e_ident, ELFMAG, SELFMAG) != 0 || header.e_ident[EI_CLASS] != ELFCLASS64 ||
        header.e_machine != EM_CUDA || header.e_shentsize != sizeof first)
        return fail_malformed("it is not a 64-bit cubin");

    TRY(bounded_read(cubin->source, header.e_shoff, sizeof first, &first));
    uint64_t count = count_sections(&header, &first);
    if (count > UINT32_MAX)
        return fail_malformed("it has too many sections");
    TRY(bounded_copy(cubin->source, header.e_shoff, count * sizeof first, &cubin->sections));
    cubin->section_count = count;

    uint32_t names = header.e_shstrndx == SHN_XINDEX ? first.sh_link : header.e_shstrndx;
    TRY(copy_section(cubin, names, &cubin->section_names));
    for (size_t i = 0; i < count; i++)
        if (cubin->sections[i].sh_name > cubin->sections[names].sh_size)
            return fail_malformed("a section has no name");
    return 0;
}

/* Returns 0 if there is none. */
static size_t find_section(const struct cubin *cubin, uint32_t type) {
    for (size_t i = 1; i < cubin->section_count; i++)
        if (cubin->sections[i].sh_type == type)
            return i;
    return 0;
}

/* Gives each symbol the section number that did not fit in its own 16 bits. */
static int widen_section_numbers(struct cubin *cubin) {
    size_t table = find_section(cubin, SHT_SYMTAB_SHNDX);
    AUTO_FREE uint32_t *numbers = NULL;
    size_t count = table ? cubin->sections[table].sh_size / sizeof *numbers : 0;
    if (table)
        TRY(copy_section(cubin, table, &numbers));

    for (size_t i = 0; i < cubin->symbol_count; i++) {
        uint32_t *section = &cubin->symbols[i].section;
        if (*section == SHN_XINDEX && i < count)
            *section = numbers[i];
        else if (*section == SHN_ABS)
            *section = SHN_UNDEF;
        if (*section >= cubin->section_count)
            return fail_malformed("a symbol's section is missing");
    }
    return 0;
}

static int read_symbols(struct cubin *cubin) {
    size_t table = find_section(cubin, SHT_SYMTAB);
    if (!table)
        return fail(OUTCOME_REFUSED, "a cubin has no symbol table");
    AUTO_FREE Elf64_Sym *raw = NULL;
    uint32_t names = cubin->sections[table].sh_link;
    TRY(copy_section(cubin, table, &raw));
    TRY(copy_section(cubin, names, &cubin->symbol_names));

    size_t count = cubin->sections[table].sh_size / sizeof *raw;
    cubin->symbols = calloc(count + 1, sizeof *cubin->symbols);
    if (!cubin->symbols)
        return fail_memory();
    for (size_t i = 0; i < count; i++) {
        if (raw[i].st_name > cubin->sections[names].sh_size)
            return fail_malformed("a symbol has no name");
        cubin->symbols[i] = (struct cubin_symbol){.name = cubin->symbol_names + raw[i].st_name,
                                                  .section = raw[i].st_shndx,
                                                  .type = ELF64_ST_TYPE(raw[i].st_info),
                                                  .other = raw[i].st_other,
                                                  .offset = raw[i].st_value,
                                                  .size = raw[i].st_size};
    }
    cubin->symbol_count = count;
    return widen_section_numbers(cubin);
}

int cubin_open(struct cubin *cubin, const struct image_source *source) {
    cubin->source = source;
    TRY(read_sections(cubin));
    return read_symbols(cubin);
}

void cubin_close(struct cubin *cubin) {
    free(cubin->sections);
    free(cubin->symbols);
    free(cubin->section_names);
    free(cubin->symbol_names);
}

const char *cubin_section_name(const struct cubin *cubin, uint32_t section) {
    return cubin->section_names + cubin->sections[section].sh_name;
}

static int visit_table(const struct cubin *cubin, size_t index,
                       int (*visit)(const struct cubin_relocation *relocation, void *context),
                       void *context) {
    const Elf64_Shdr *table = &cubin->sections[index];
    if (table->sh_info >= cubin->section_count)
        return fail_malformed("a relocation's section is missing");
    if (!(cubin->sections[table->sh_info].sh_flags & SHF_ALLOC))
        return 0;

    AUTO_FREE char *entries = NULL;
    TRY(copy_section(cubin, index, &entries));
    size_t step = table->sh_type == SHT_RELA ? sizeof(Elf64_Rela) : sizeof(Elf64_Rel);
    for (size_t at = 0; at + step <= table->sh_size; at += step) {
        Elf64_Rela raw = {0};
        memcpy(&raw, entries + at, step);
        if (ELF64_R_SYM(raw.r_info) >= cubin->symbol_count)
            return fail_malformed("a relocation's symbol is missing");
        struct cubin_relocation relocation = {.section = table->sh_info,
                                              .offset = raw.r_offset,
                                              .type = ELF64_R_TYPE(raw.r_info),
                                              .symbol = &cubin->symbols[ELF64_R_SYM(raw.r_info)],
                                              .addend = raw.r_addend};
        TRY(visit(&relocation, context));
    }
    return 0;
}

int cubin_visit_relocations(const struct cubin *cubin,
                            int (*visit)(const struct cubin_relocation *relocation, void *context),
                            void *context) {
    for (size_t i = 1; i < cubin->section_count; i++)
        if (cubin->sections[i].sh_type == SHT_REL || cubin->sections[i].sh_type == SHT_RELA)
            TRY(visit_table(cubin, i, visit, context));
    return 0;
}
