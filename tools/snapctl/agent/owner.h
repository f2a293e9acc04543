/* Whose dumps a caller may make, see and restore: its Kubernetes namespace's if it is in a pod,
 * whatever its uid, and otherwise its user's. */
#pragma once

#include "tools/snapctl/agent/peer.h"

#define OWNER_NAME_SIZE 128

/* The name is that of a folder, here and on the remote. It must come from the kernel or from the
 * host's root, and never from the caller. */
int owner_of(const struct peer *peer, char ret_name[OWNER_NAME_SIZE]);
