/* What `restore ID` and `run --restore TAG` share. */
#pragma once

#include "tools/snapctl/cli/arguments.h"

/* Restores a `process` snapshot, and reports. In the foreground it returns only a failure. */
int start_copy(const struct arguments *arguments, const char *store, const char *id,
               bool foreground);
