/* Tells a tree's TCP sockets from others' in its network namespace. */
#pragma once

#include <netinet/in.h>
#include <stdbool.h>
#include <sys/types.h>

struct socket_owners {
    unsigned own, others; /* how many sockets the tree holds, and how many it does not */
};

/* Of the listeners that a connection to this address could reach. */
struct socket_owners socket_find_listeners(pid_t root, const struct sockaddr *address);

/* Of the other end of our connection. Both are 0 until someone has accepted it. */
struct socket_owners socket_find_peer(pid_t root, int fd);
