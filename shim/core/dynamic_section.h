/* The tables that the loader reads in a loaded library. Reading them takes none of its locks. */
#pragma once

#include <link.h>
#include <stdint.h>

/* 0 or NULL if the library has no such entry. */
uint64_t dynamic_value(const struct dl_phdr_info *object, int64_t tag);
void *dynamic_table(const struct dl_phdr_info *object, int64_t tag);

/* The function of that name which this very library exports, or NULL. */
void *dynamic_function(const struct dl_phdr_info *object, const char *name);
