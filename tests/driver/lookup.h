/* The tables that generate.py writes. This header stands alone, because the generated file declares
 * entry points differently from cuda.h. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* One variant of an entry point. Those of one name are in order of version. */
struct variant {
    const char *name;
    int version;
    bool is_per_thread;
    int (*function)(void);
};

struct error_name {
    int status;
    const char *name, *text;
};

extern const struct variant variants[];
extern const size_t variant_count;
extern const struct error_name error_names[];
extern const size_t error_name_count;

/* What an entry point that is not simulated does. */
int refuse_unsimulated(const char *symbol);
