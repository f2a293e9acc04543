/* Repairs rot in place. Only bytes that are known to be wrong are written, and only with what their
 * hash says they once were. So it is safe beside readers and safe to interrupt, and it serves every
 * snapshot that names the pack, and every process that has it open. */
#pragma once

#include "common/store/store.h"

/* Goes through those of the snapshot's packs that a reader has marked corrupt. Returns how many
 * chunks it has repaired from copies in other packs. A pack that has lost its table is beyond
 * it. */
int store_repair(struct store *store, const char *id);
