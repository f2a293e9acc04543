/* Stands in for functions whose names are not known until their library is loaded. */
#pragma once

#include <stdbool.h>

/* Gives the function to use in place of `real`, or `real`. It must give the same each time. */
typedef void *patch_chooser(const char *name, void *real);

/* Afterwards every way to one of the library's functions by name leads to what was chosen: dlsym,
 * and the calls of objects that are linked to it, whenever they were or are loaded. Any thread may
 * call this, more than once. Returns whether it worked. */
bool patch_symbols(const char *soname, patch_chooser *choose);
