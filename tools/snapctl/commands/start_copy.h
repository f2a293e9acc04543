/* What `restore ID`, `run --restore TAG` and `serve` share. */
#pragma once

#include "tools/snapctl/cli/parse_arguments.h"
#include "tools/snapctl/remote/stream.h"

/* Also makes --criu take effect. */
int start_copy_options(const struct arguments *arguments, struct loader_options *ret_options);

/* Prepares the stream for --from. */
int start_copy_stream(const struct arguments *arguments, const char *store, struct stream *stream);

/* Restores a `process` snapshot, and reports. In the foreground it returns only a failure.
 * `copy` is COPY_INIT, with its source and its callbacks if it has any. */
int start_copy(const struct arguments *arguments, const char *store, const char *id,
               bool foreground, struct copy copy);
