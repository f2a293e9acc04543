/* Reads the YAML file of `serve --config`. */
#pragma once

#include "tools/snapctl/serve/model_options.h"

/* A model's own settings override those at the top of the file, and those the `defaults`. A
 * mistake is named with its line. Free the list whatever the result. */
int model_file_read(const char *path, json_t *defaults, struct model_list *list);
