#include "common/base/loaded_libraries.h"

#include "common/base/util.h"

const Elf64_Phdr *library_segment(const struct dl_phdr_info *library, unsigned type,
                                  uintptr_t address) {
    for (int i = 0; i < library->dlpi_phnum; i++) {
        const Elf64_Phdr *each = &library->dlpi_phdr[i];
        if (each->p_type == type && address - library->dlpi_addr - each->p_vaddr < each->p_memsz)
            return each;
    }
    return NULL;
}

struct search {
    uintptr_t address;
    struct dl_phdr_info *found;
};

static int holds_address(struct dl_phdr_info *library, size_t size, void *argument) {
    (void)size;
    const struct search *search = argument;
    *search->found = *library;
    return library_segment(library, PT_LOAD, search->address) != NULL;
}

bool library_at(const void *address, struct dl_phdr_info *ret_library) {
    return dl_iterate_phdr(holds_address, &(struct search){(uintptr_t)address, ret_library});
}

bool library_is_named(const struct dl_phdr_info *library, const char *prefix) {
    return text_starts_with(basename(library->dlpi_name), prefix);
}

static int has_name(struct dl_phdr_info *library, size_t size, void *prefix) {
    (void)size;
    return library_is_named(library, prefix);
}

bool library_is_loaded(const char *prefix) {
    return dl_iterate_phdr(has_name, (void *)prefix);
}
