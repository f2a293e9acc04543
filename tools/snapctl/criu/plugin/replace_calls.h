/* CRIU has no hook for its calls to the C library, so this changes where its imports lead. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

struct replacement {
    const char *name; /* it stands for its variants too, such as open64 and __open_2 */
    void (*function)(void);
    bool is_needed; /* a CRIU that does not import it is not the one that we know */
};

/* The plugin's own calls stay as they are. Returns whether it has succeeded. */
bool replace_calls(const struct replacement *all, size_t count);
