/* Splits shell text into commands and words, well enough to find the paths in it. Runs nothing. */
#pragma once

#include <jansson.h>

/* Reads the next command, and moves *text past it. Returns an array of words, which need not be
 * UTF-8; a file that output is sent to is left out. A variable is taken from the object `assigned`,
 * or else from the environment. `$(dirname ...)` stands for `script_folder`. */
json_t *shell_next_command(const char **text, const json_t *assigned, const char *script_folder);
