/* Shows a log as the driver calls that would rebuild it. */
#pragma once

#include "common/object_log/records.h"

/* Calls `emit` for each call, in order, with the record that it serves. */
void log_trace(const struct log *log,
               void (*emit)(const struct record *record, const char *call, void *context),
               void *context);
