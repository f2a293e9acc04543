/* TCP connections with both ends in the tree, such as those between NCCL's ranks. CRIU closes every
 * connection, so a copy gets a new pair for each, with the bytes that were yet to be read. Each end
 * is a slot of the kind "link" in the metadata's "streams".
 *
 * An end has its "inode", its "peer"'s (0 if that has been closed), its timeouts and flags, its
 * other "options" by their names in C, and the blob "unread". */
#pragma once

#include "common/store/writer.h"
#include "tools/snapctl/criu/rpc.h"
#include "tools/snapctl/process/tree.h"

/* Adds a slot for each end to the object, under its inode. The tree is frozen, and the metadata has
 * its listeners. Asks for another try while a message waits in a connection that is yet to be
 * accepted. */
int connections_dump(const struct tree *tree, const json_t *metadata, struct store_writer *writer,
                     json_t *slots);

/* For a tree that is about to be killed. A connection that closed in the usual way would keep its
 * listener's port from a copy for a minute. */
void connections_abort_on_close(const struct tree *tree, const json_t *metadata);

/* Fails if a record is damaged, or an end has no peer. */
int connections_check(const json_t *metadata);

/* Connects the pairs, and gives them to the session. */
int connections_restore(struct snapshot *snapshot, const json_t *metadata,
                        struct rpc_session *session);
