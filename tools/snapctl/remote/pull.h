/* Brings a snapshot from a remote into a store, under the same id. */
#pragma once

#include "tools/snapctl/base/phases.h"
#include "tools/snapctl/remote/remote.h"

/* Takes `info` as the remote lists it, and leaves it as the store does. Returns 1 if the store had
 * it whole already. One that it has damaged is replaced. */
int pull_snapshot(struct remote *remote, struct store *store, const char *store_path,
                  struct phases *phases, struct snapshot_info *info);
