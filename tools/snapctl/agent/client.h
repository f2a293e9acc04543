/* What takes root or changes a store, done by this process or else by the agent. A caller of the
 * agent reads its owner's store by itself. */
#pragma once

#include "common/settings/agent_socket.h"
#include "common/store/names.h"
#include "tools/snapctl/process/dump.h"
#include "tools/snapctl/process/restore.h"

#define AGENT_BRIEF_MS 1000 /* for a command that can do without */
#define NO_AGENT 1

/* Gives the path of the owner's store, which store_open() can read from now on. If this process is
 * to use no agent, returns NO_AGENT and leaves the path as it is. */
int agent_open_store(uint64_t timeout_ms, char ret_path[PATH_MAX]);

/* Whether this is that path. */
bool agent_has_store(const char *path);

/* Brings the dump of that name from the administrator's remote, if there is one that the store
 * lacks. */
int agent_fetch(const char *name);

/* Each has the agent do it, if there is one for the store, and otherwise calls dump_tree(),
 * restore_copy(), store_forget_unless(), name_set() or name_remove(). */
int dump_program(const struct dump_options *options, struct dumped *dumped);
int restore_program(const char *store, const char *id, struct loader_options options,
                    bool foreground, struct copy *copy);
int forget_snapshot(struct store *store, const struct snapshot_info *info, enum naming kept);
int set_name(const struct store *store, struct name *name);
int remove_name(const struct store *store, const char *text);
