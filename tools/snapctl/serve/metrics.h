/* The metrics of processes, and of a store. Each function adds to an exposition. */
#pragma once

#include <jansson.h>

#include "common/protocol/protocol.h"

/* Of all that `snapctl ps` lists. One that is silent for this long, and a second, is unknown. */
int metrics_add_processes(json_t *prometheus, uint64_t patience_ms);

/* One process's tally. */
void metrics_add_stats(json_t *prometheus, json_t *labels, const struct stats *stats);

int metrics_add_store(json_t *prometheus, const char *path);
