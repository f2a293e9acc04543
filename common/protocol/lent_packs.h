/* A process closes its snapshot's packs for a dump, and they may be deleted meanwhile. snapctl has
 * the same snapshot open, and lends it its own descriptors. They travel in the queue of a socket,
 * which is one descriptor however many they are. */
#pragma once

#include "common/store/reader.h"

/* Closes the snapshot's files, and keeps the rest of it. */
void packs_let_go(struct snapshot *snapshot);

/* Returns such a socket, or -1. */
int packs_lend(struct snapshot *snapshot);

/* Makes the snapshot readable again, though not pinned. After a failure it may be tried again. */
int packs_borrow(struct snapshot *snapshot, int socket);
