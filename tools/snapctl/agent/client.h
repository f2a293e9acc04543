/* The caller's side. It reads its owner's store by itself, and asks the agent for whatever changes
 * that or takes root. */
#pragma once

#include "common/settings/agent_socket.h"
#include "common/store/names.h"
#include "tools/snapctl/process/dump.h"
#include "tools/snapctl/process/restore.h"

/* For a command that can do without. */
#define AGENT_BRIEF_MS 1000

/* Gives the path of the owner's store, which store_open() can read from now on. */
int agent_open_store(uint64_t timeout_ms, char ret_path[PATH_MAX]);

/* Whether this is that path. */
bool agent_has_store(const char *path);

/* Brings the dump of that name from the administrator's remote, if there is one that the store
 * lacks. */
int agent_fetch(const char *name);

/* Each does as dump_tree(), restore_copy(), store_forget_unless(), name_set() and name_remove()
 * do. The first two go through the agent if one is set up, and the others if it has the store. */
int agent_dump(const struct dump_options *options, struct dumped *dumped);
int agent_restore(const char *store, const char *id, struct loader_options options, bool foreground,
                  struct copy *copy);
int agent_forget(struct store *store, const struct snapshot_info *info, enum naming kept);
int agent_name_set(const struct store *store, struct name *name);
int agent_name_remove(const struct store *store, const char *text);
