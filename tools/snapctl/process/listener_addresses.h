/* Where a dump or a copy listens, for those who connect to it. */
#pragma once

#include "tools/snapctl/process/listener_record.h"

#define AUTO_LISTENER_ADDRESSES CLEANUP(listener_addresses_free)

/* It has no pointers, so it can be sent to another process. */
struct listener_address {
    char name[SOCKET_PATH_BYTES];    /* its port or path in the dump, which is the OLD of --port */
    char text[SOCKET_PATH_BYTES];    /* such as 0.0.0.0:8000, [::1]:8000, /run/it or @it */
    struct sockaddr_storage storage; /* to connect to; loopback, if it listens on every address */
    socklen_t size;
    int type; /* such as SOCK_STREAM */
    enum listener_use use;
    bool is_private, has_moved;
};

/* Start from {0}. Sockets that share an address count as one. */
struct listener_addresses {
    struct listener_address *items;
    size_t count;
};

/* Those of a dump. Free them whatever the result. */
int listener_addresses_read(const json_t *metadata, struct listener_addresses *addresses);

/* Those of a copy. A path that only the copy sees is reached through `init`, its pid 1. */
void listener_addresses_of(const struct listeners *listeners, pid_t init,
                           struct listener_addresses *addresses);

void listener_addresses_free(struct listener_addresses *addresses);

/* The one on which the program serves. It is the same for a dump and for its copies. A failure
 * lists the candidates, and names --to. */
int listener_addresses_find_served(const struct listener_addresses *addresses,
                                   const struct listener_address **ret_address);

json_t *listener_addresses_json(const struct listener_addresses *addresses);

/* All of it, for an agent to send to its caller. */
json_t *listener_addresses_pack(const struct listener_addresses *addresses);
int listener_addresses_unpack(const json_t *json, struct listener_addresses *addresses);

/* Lists those that outsiders may want, for the caller to free. NULL if there are none. */
char *listener_addresses_text(const struct listener_addresses *addresses, bool only_moved);
