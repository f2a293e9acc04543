/* Finds the processes that pin snapshots. */
#pragma once

#include <jansson.h>

#include "common/store/usage.h"

/* An object, from the id of each pinned snapshot to an array of {"pid", "command"}. A process that
 * cannot be seen from here, as in another container or on another host, is left out. */
json_t *pins_find(const struct usage *usage);

/* Such as "process 12 (python serve.py)". The caller frees it. */
char *pins_text(const json_t *pins, const char *id);
