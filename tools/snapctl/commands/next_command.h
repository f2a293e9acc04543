/* Suggests what to do with a snapshot that a command has just made or fetched. */
#pragma once

#include "tools/snapctl/base/command_line.h"
#include "tools/snapctl/cli/parse_arguments.h"

/* Restoring it if it is a dump, and otherwise showing it. `name` means it just now, or is empty. */
void next_for_snapshot(const struct arguments *arguments, const char *store,
                       const struct snapshot_info *info, const char *name);

/* Restoring it from the remote if it is a dump, and otherwise pulling it. */
void next_for_remote(const struct remote *remote, const struct snapshot_info *info,
                     const char *where);
