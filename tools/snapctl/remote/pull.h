/* Brings a snapshot from a remote into a store, under the same id. */
#pragma once

#include "common/store/names.h"
#include "common/store/reader.h"
#include "tools/snapctl/base/phases.h"
#include "tools/snapctl/remote/remote.h"

struct pull;

/* Finds what must be fetched. `info` is as the remote lists it, and ends as the store does. Returns
 * 1 if the store has it whole already. `phases` may be NULL. Free the pull whatever the result. */
int pull_begin(struct remote *remote, struct store *store, const char *store_path,
               struct phases *phases, struct snapshot_info *info, struct pull **ret_pull);

/* Fetches and lists it. One that the store has damaged is replaced. */
int pull_run(struct pull *pull);

/* Once the store has the snapshot, gives it the remote's name, if that is set to it. */
int pull_name(struct store *store, struct name name, const char *id);

/* Whether the disk is too small for the packs to stay once their chunks are stored. */
bool pull_is_cramped(const struct pull *pull);

/* Unless it is cramped, and before it runs: opens the snapshot to be. The supplier is to call
 * pull_read(), which waits for the chunk's pack while another thread runs the pull, and calls
 * `on_wait` meanwhile. */
int pull_preview(struct pull *pull, struct chunk_supplier supplier, struct snapshot **ret_snapshot);
int pull_read(struct pull *pull, struct hash hash, size_t size, struct packed *chunk,
              void (*on_wait)(void));

void pull_free(struct pull *pull);

static inline void pull_free_pointed(struct pull **pull) {
    pull_free(*pull);
}
