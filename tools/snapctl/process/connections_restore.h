/* Makes the connections that process/connections_dump.h describes. */
#pragma once

#include <jansson.h>

#include "common/store/reader.h"

/* Gives the end that the slot stands for. `waiting` is an object, in which the other end is kept
 * until its own slot comes. */
int link_open(struct snapshot *snapshot, const json_t *slot, const json_t *section, json_t *waiting,
              int *ret_fd);

/* Closes those that were never asked for. */
void links_close(json_t **waiting);
