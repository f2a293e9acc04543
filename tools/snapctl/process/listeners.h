/* The addresses that a tree listens on. CRIU would take a Unix socket's path from whoever has it,
 * and lets two copies share a TCP port. */
#pragma once

#include <jansson.h>

#include "tools/snapctl/process/tree.h"

/* Gives the dossier's "addresses". */
json_t *listeners_list(const struct tree *tree);

/* Refuses if one is in use. Makes the folders of those that are paths, and brings up the loopback
 * interface of a fresh network namespace, without which CRIU does not start. */
int listeners_prepare(const json_t *section);
