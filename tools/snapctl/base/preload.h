/* Sets up the environment in which programs start under the library. */
#pragma once

#include <limits.h>

#define LIBRARY_NAME "libgpusnap.so"

/* Looks for a file in folders that are relative to this snapctl's own, up to a NULL. */
int find_installed(const char *name, const char *const *places, char ret_path[PATH_MAX]);

/* The library that was built or installed with this snapctl. */
int preload_find_library(char ret_path[PATH_MAX]);

/* Fails if no program could be made to load a library from there. */
int preload_check_path(const char *path);

/* Changes the environment so that programs started from here load the library, once, and after
 * whatever is preloaded already: a sanitizer's runtime must stay first. */
int preload_library(const char *path);

/* Makes the first cuInit of programs started from here replay this snapshot. */
int preload_set_restore(const char *id, const char *store);

/* `meson install` keeps the Python module outside any one Python's folders. pip does not. */
int preload_python_module(void);

/* With NULL, unsets it. */
int preload_set_variable(const char *name, const char *value);
