/* The addresses that a tree's sockets are bound to: the metadata's "addresses". CRIU would take a
 * Unix socket's path from whoever has it, and lets two copies share a TCP port. */
#pragma once

#include "tools/snapctl/base/causes.h"
#include "tools/snapctl/process/tree.h"

void listeners_dump(const struct tree *tree, json_t *metadata);

/* Names each that is in use, or that this host cannot have. */
void listeners_check(const json_t *metadata, struct causes *causes);

/* Moves those on the old host's own addresses to this one's, and frees the ports that closed
 * connections hold. Makes the folders of those that are
 * paths, and brings up the loopback interface of a fresh network namespace, without which CRIU does
 * not start. */
int listeners_restore(const json_t *metadata, int image_folder);

/* Tells the copy of those moves, before it runs. */
int listeners_announce_moves(const json_t *metadata, pid_t root);
