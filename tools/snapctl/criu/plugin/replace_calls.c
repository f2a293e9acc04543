#include "tools/snapctl/criu/plugin/replace_calls.h"

#include <link.h>
#include <sys/mman.h>

#include "common/base/util.h"

static bool is_variant(const char *symbol, const char *name) {
    symbol += strspn(symbol, "_");
    if (strncmp(symbol, name, strlen(name)) != 0)
        return false;
    symbol += strlen(name);
    symbol += strncmp(symbol, "64", 2) == 0 ? 2 : 0;
    return !*symbol || strcmp(symbol, "_2") == 0;
}

/* The loader has made the addresses absolute. */
static uintptr_t dynamic_value(const struct link_map *program, Elf64_Sxword tag) {
    const Elf64_Dyn *entry = program->l_ld;
    while (entry->d_tag != DT_NULL && entry->d_tag != tag)
        entry++;
    return entry->d_un.d_val;
}

/* Gives how many imports it has replaced, or -1. */
static int replace(const struct link_map *program, const struct replacement *wanted) {
    static const Elf64_Sxword tables[][2] = {{DT_JMPREL, DT_PLTRELSZ}, {DT_RELA, DT_RELASZ}};
    const Elf64_Sym *symbols = (const Elf64_Sym *)dynamic_value(program, DT_SYMTAB);
    const char *names = (const char *)dynamic_value(program, DT_STRTAB);
    int count = 0;
    for (size_t i = 0; i < COUNT_OF(tables); i++) {
        const Elf64_Rela *it = (const Elf64_Rela *)dynamic_value(program, tables[i][0]);
        for (size_t left = dynamic_value(program, tables[i][1]) / sizeof *it; left--; it++) {
            size_t symbol = ELF64_R_SYM(it->r_info);
            uintptr_t slot = program->l_addr + it->r_offset;
            if (!symbol || !is_variant(names + symbols[symbol].st_name, wanted->name))
                continue;
            if (mprotect((void *)(slot - slot % PAGE_BYTES), 1, PROT_READ | PROT_WRITE) < 0)
                return -1;
            *(void (**)(void))slot = wanted->function;
            count++;
        }
    }
    return count;
}

bool replace_calls(const struct replacement *all, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (replace(_r_debug.r_map, &all[i]) < all[i].is_needed)
            return false;
    return true;
}
