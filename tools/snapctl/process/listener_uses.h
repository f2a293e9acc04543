/* Tells the listeners that a tree keeps for its own processes from those that outsiders use. */
#pragma once

#include "tools/snapctl/process/address_moves.h"
#include "tools/snapctl/process/tree.h"

/* A Unix socket's name as a listener has it, for the caller to free. It is empty if there is none.
 */
char *socket_path_of(pid_t pid, const struct sockaddr_un *address, size_t size);

/* Adds a "use" to each of the metadata's "addresses". The tree is frozen. `moves` are its own, if
 * it is a copy. `ready_port` may be 0. */
int listener_uses_dump(const struct tree *tree, const struct address_moves *moves,
                       uint16_t ready_port, json_t *metadata);
