/* The program and the libraries that it has loaded. Unlike dladdr, none of this waits for a thread
 * that is in a constructor. */
#pragma once

#include <link.h>
#include <stdbool.h>

/* The one that holds the address. */
bool library_at(const void *address, struct dl_phdr_info *ret_library);

/* Whether the name of its file starts so. */
bool library_is_named(const struct dl_phdr_info *library, const char *prefix);
bool library_is_loaded(const char *prefix);

/* The segment of that type which holds the address, or NULL. */
const Elf64_Phdr *library_segment(const struct dl_phdr_info *library, unsigned type,
                                  uintptr_t address);
