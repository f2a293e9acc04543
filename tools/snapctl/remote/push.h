/* Puts a snapshot on a remote: packs, then their table and its map, and last its description. */
#pragma once

#include "common/store/names.h"
#include "common/store/reader.h"
#include "tools/snapctl/base/phases.h"
#include "tools/snapctl/remote/remote.h"

/* The remote must have been opened for this snapshot. Gives it as the remote lists it. */
int push_snapshot(struct remote *remote, struct snapshot *snapshot, struct phases *phases,
                  struct snapshot_info *ret_info);

/* Sets or moves a name there, once its snapshot has been pushed. */
int push_name(struct remote *remote, const struct name *name);
