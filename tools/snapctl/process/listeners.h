/* The addresses that a tree listens on: the metadata's "addresses". CRIU would take a Unix socket's
 * path from whoever has it, and lets two copies share a TCP port. */
#pragma once

#include "tools/snapctl/process/tree.h"

void listeners_dump(const struct tree *tree, json_t *metadata);

/* Fails if a record is damaged. Whether an address is free is left to the restore, since that
 * varies from moment to moment. */
int listeners_check(const json_t *metadata);

/* Refuses if one is in use. Makes the folders of those that are paths, and brings up the loopback
 * interface of a fresh network namespace, without which CRIU does not start. */
int listeners_restore(const json_t *metadata);
