/* Changes the library's table of symbols, from which the loader answers from now on, and then the
 * answers that it has given already. No code is changed. */
#include "shim/intercept/patch_symbols.h"

#include <dlfcn.h>
#include <sys/mman.h>

#include "common/base/loaded_libraries.h"
#include "common/base/util.h"
#include "shim/core/dynamic_section.h"

struct patching {
    patch_chooser *choose;
    struct dl_phdr_info library;
    bool failed;
};

static size_t count_symbols(const struct dl_phdr_info *object) {
    const uint32_t *hash = dynamic_table(object, DT_HASH);
    if (hash)
        return hash[1];
    hash = dynamic_table(object, DT_GNU_HASH);
    const uint32_t *buckets = hash + 4 + 2 * (size_t)hash[2], *chains = buckets + hash[0];
    uint32_t last = 0;
    for (uint32_t i = 0; i < hash[0]; i++)
        last = MAX(last, buckets[i]);
    while (last && !(chains[last - hash[1]] & 1))
        last++;
    return last + 1;
}

static bool overwrite(const struct dl_phdr_info *object, uint64_t *place, uint64_t value) {
    uintptr_t page = (uintptr_t)place / PAGE_BYTES * PAGE_BYTES;
    unsigned flags = library_segment(object, PT_LOAD, (uintptr_t)place)->p_flags;
    bool is_sealed = library_segment(object, PT_GNU_RELRO, page + PAGE_BYTES - 1);
    int protection =
        PROT_READ | (flags & PF_X ? PROT_EXEC : 0) | (flags & PF_W && !is_sealed ? PROT_WRITE : 0);
    if (mprotect((void *)page, PAGE_BYTES, protection | PROT_WRITE) < 0)
        return false;
    __atomic_store_n(place, value, __ATOMIC_RELEASE);
    (void)mprotect((void *)page, PAGE_BYTES, protection);
    return true;
}

/* `place` holds an address, less `base`. */
static void patch(struct patching *patching, const struct dl_phdr_info *object, const char *name,
                  uint64_t *place, uint64_t base) {
    uint64_t real = *place + base;
    const Elf64_Phdr *segment = library_segment(&patching->library, PT_LOAD, real);
    if (!segment || !(segment->p_flags & PF_X))
        return;
    uint64_t chosen = (uintptr_t)patching->choose(name, (void *)real);
    if (chosen != real && !overwrite(object, place, chosen - base))
        patching->failed = true;
}

static int patch_symbol_table(struct dl_phdr_info *object, size_t size, void *argument) {
    (void)size;
    struct patching *patching = argument;
    if (object->dlpi_phdr != patching->library.dlpi_phdr)
        return 0;
    Elf64_Sym *symbols = dynamic_table(object, DT_SYMTAB);
    const char *names = dynamic_table(object, DT_STRTAB);
    for (Elf64_Sym *each = symbols, *end = symbols + count_symbols(object); each < end; each++)
        if (ELF64_ST_TYPE(each->st_info) == STT_FUNC && each->st_shndx != SHN_UNDEF)
            patch(patching, object, names + each->st_name, &each->st_value, object->dlpi_addr);
    return 1;
}

static int patch_relocations(struct dl_phdr_info *object, size_t size, void *argument) {
    (void)size;
    static const int64_t tables[][2] = {{DT_RELA, DT_RELASZ}, {DT_JMPREL, DT_PLTRELSZ}};
    const Elf64_Sym *symbols = dynamic_table(object, DT_SYMTAB);
    const char *names = dynamic_table(object, DT_STRTAB);
    for (size_t table = 0; table < COUNT_OF(tables); table++) {
        const Elf64_Rela *entries = dynamic_table(object, tables[table][0]);
        size_t count = dynamic_value(object, tables[table][1]) / sizeof *entries;
        for (size_t i = table ? 0 : dynamic_value(object, DT_RELACOUNT); i < count; i++) {
            const Elf64_Sym *symbol = &symbols[ELF64_R_SYM(entries[i].r_info)];
            uint64_t type = ELF64_R_TYPE(entries[i].r_info);
            uint64_t place = object->dlpi_addr + entries[i].r_offset;
            if (symbol->st_shndx == SHN_UNDEF && place % sizeof place == 0 &&
                (type == R_X86_64_JUMP_SLOT || type == R_X86_64_GLOB_DAT || type == R_X86_64_64))
                patch(argument, object, names + symbol->st_name, (uint64_t *)place, 0);
        }
    }
    return 0;
}

bool patch_symbols(const char *soname, patch_chooser *choose) {
    struct patching patching = {.choose = choose};
    void *handle = dlopen(soname, RTLD_LAZY | RTLD_NOLOAD); /* never closed: stubs lead into it */
    const struct link_map *map;
    if (!handle || dlinfo(handle, RTLD_DI_LINKMAP, &map) < 0 ||
        !library_at(map->l_ld, &patching.library))
        return false;
    /* Inside dl_iterate_phdr, whose lock keeps two threads from unsealing one page. */
    dl_iterate_phdr(patch_symbol_table, &patching);
    /* This waits for any load under way, whose pages must not be sealed while it writes them. */
    (void)dlopen(soname, RTLD_LAZY | RTLD_NOLOAD);
    dl_iterate_phdr(patch_relocations, &patching);
    return !patching.failed;
}
