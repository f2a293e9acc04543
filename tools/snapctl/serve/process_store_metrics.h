/* The metrics of processes, and of a store. Each function adds to the object of prometheus.h. */
#pragma once

#include <jansson.h>

#include "common/protocol/protocol.h"

/* Of all that `snapctl ps` lists. One that is silent for this long, and a second, is unknown. */
int metrics_add_processes(json_t *metrics, uint64_t patience_ms);

/* One process's stats. */
void metrics_add_stats(json_t *metrics, json_t *labels, const struct stats *stats);

int metrics_add_store(json_t *metrics, const char *path);
