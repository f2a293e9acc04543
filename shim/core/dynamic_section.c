#include "shim/core/dynamic_section.h"

#include <stdbool.h>
#include <string.h>

uint64_t dynamic_value(const struct dl_phdr_info *object, int64_t tag) {
    for (int i = 0; i < object->dlpi_phnum; i++)
        if (object->dlpi_phdr[i].p_type == PT_DYNAMIC)
            for (const Elf64_Dyn *each = (void *)(object->dlpi_addr + object->dlpi_phdr[i].p_vaddr);
                 each->d_tag != DT_NULL; each++)
                if (each->d_tag == tag)
                    return each->d_un.d_val;
    return 0;
}

/* The loader makes these absolute, unless the section is read-only. */
void *dynamic_table(const struct dl_phdr_info *object, int64_t tag) {
    uint64_t value = dynamic_value(object, tag);
    return (void *)(value && value < object->dlpi_addr ? value + object->dlpi_addr : value);
}

/* Narrows the symbols to a range that has the name, if any does. */
static void find_candidates(const struct dl_phdr_info *object, const char *name,
                            uint32_t *ret_first, uint32_t *ret_end) {
    const uint32_t *table = dynamic_table(object, DT_GNU_HASH);
    if (!table || !table[0]) {
        table = dynamic_table(object, DT_HASH);
        *ret_first = 0;
        *ret_end = table ? table[1] : 0;
        return;
    }
    uint32_t hash = 5381;
    for (const char *letter = name; *letter; letter++)
        hash = hash * 33 + (unsigned char)*letter;
    const uint32_t *buckets = table + 4 + 2 * (size_t)table[2], *chains = buckets + table[0];
    *ret_first = *ret_end = buckets[hash % table[0]];
    for (bool is_last = !*ret_first; !is_last; ++*ret_end)
        is_last = chains[*ret_end - table[1]] & 1;
}

void *dynamic_function(const struct dl_phdr_info *object, const char *name) {
    const Elf64_Sym *symbols = dynamic_table(object, DT_SYMTAB);
    const char *names = dynamic_table(object, DT_STRTAB);
    uint32_t first, end;
    find_candidates(object, name, &first, &end);
    for (uint32_t i = first; i < end; i++)
        if (ELF64_ST_TYPE(symbols[i].st_info) == STT_FUNC && symbols[i].st_shndx != SHN_UNDEF &&
            strcmp(names + symbols[i].st_name, name) == 0)
            return (void *)(object->dlpi_addr + symbols[i].st_value);
    return NULL;
}
