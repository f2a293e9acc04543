/* When a copy is suspended or ended: because it is idle, has been replaced or has hung, or because
 * its pool or the host needs the room. Never with a request in flight. */
#pragma once

#include "tools/snapctl/serve/replica.h"

/* replica_advance() in those two phases. */
uint64_t replica_advance_running(struct replica *replica);
uint64_t replica_advance_suspended(struct replica *replica);

/* Whether the host has memory, and the pool a slot, for one more copy; or whether nothing can be
 * done about that. If not, it has the least recently used copy end. */
bool replicas_make_host_room(uint64_t host_bytes, bool is_extra);
