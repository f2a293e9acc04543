/* Starts programs under the library. */
#pragma once

#include "tools/snapctl/cli/arguments.h"

#define LIBRARY_NAME "libgpusnap.so"

/* The library that was built or installed with this snapctl. */
int library_find(char ret_path[PATH_MAX]);

/* Fails if no program could be made to load a library from there. */
int library_check_path(const char *path);

/* Changes the environment so that programs started from here load the library, once, and after
 * whatever is preloaded already: a sanitizer's runtime must stay first. */
int library_preload(const char *path);

/* Makes the first cuInit of programs started from here replay this snapshot. */
int launch_set_restore(const char *id, const char *store);

/* Lets --criu take the place of GPUSNAP_CRIU. */
int launch_choose_criu(const struct arguments *arguments);

/* Becomes the program in `arguments`, with the settings given there. Returns only a failure. */
int launch(const struct arguments *arguments);
