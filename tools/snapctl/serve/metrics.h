/* The metrics of processes, and of a store. Each function adds to an exposition. */
#pragma once

#include <jansson.h>

#include "common/protocol/protocol.h"

/* Of all that `snapctl ps` lists. One that is silent for this long, and a second, is unknown. */
int survey_processes(json_t *exposition, uint64_t patience_ms);

/* One process's tally. */
void survey_tally(json_t *exposition, json_t *labels, const struct tally *tally);

int survey_store(json_t *exposition, const char *path);
