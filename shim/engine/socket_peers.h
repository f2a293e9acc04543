/* The connections that ranks make. NCCL, Gloo and UCX listen wherever the kernel puts them, whereas
 * a service has a port that is known. */
#pragma once

#include "common/base/endpoint.h"
#include "common/protocol/protocol.h"

/* Whether it is a connection with no port below `first_port`. */
bool socket_joins_ranks(int fd, unsigned first_port, struct endpoint *ret_own,
                        struct endpoint *ret_peer);

/* Whether a TCP connection to it would find a listener on this host. */
bool socket_listens_at(const struct endpoint *end);

/* Adds each process under the library that has the far end of such a connection. It asks only the
 * kernel, so that a stranger which is stopped holds nothing up. */
int socket_peers_add(struct ranks *ranks);
