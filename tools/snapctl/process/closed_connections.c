#include "tools/snapctl/process/closed_connections.h"

#include <netinet/tcp.h>

static bool is_in_the_way(const struct tcp_socket *it, struct endpoint listener) {
    return endpoint_covers(listener, it->local) || endpoint_covers(it->local, listener);
}

bool closed_connections_alone_hold(const struct tcp_table *table, struct endpoint listener) {
    bool found = false;
    for (const struct tcp_socket *it = table->items; it < tcp_table_end(table); it++) {
        if (it->inode && is_in_the_way(it, listener))
            return false;
        found |= is_in_the_way(it, listener);
    }
    return found;
}

static socklen_t to_address(struct endpoint endpoint, struct sockaddr_in6 *address) {
    bool is_v4 = IN6_IS_ADDR_V4MAPPED(&endpoint.host);
    *address = (struct sockaddr_in6){.sin6_family = is_v4 ? AF_INET : AF_INET6};
    return address_set(address, endpoint);
}

/* A socket in repair mode may bind any port. When it connects, the kernel gives it the place of a
 * finished connection, and of no other. It sends nothing, and leaves nothing when it is closed.
 * SOCK_DESTROY would take Linux 6.0, and an option that some kernels lack. */
static void displace(const struct tcp_socket *closed) {
    struct sockaddr_in6 local, remote;
    socklen_t size = to_address(closed->local, &local);
    (void)to_address(closed->remote, &remote);
    AUTO_CLOSE int fd = socket(local.sin6_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (setsockopt(fd, IPPROTO_TCP, TCP_REPAIR, &(int){1}, sizeof(int)) == 0 &&
        bind(fd, (struct sockaddr *)&local, size) == 0)
        (void)connect(fd, (struct sockaddr *)&remote, size);
}

void closed_connections_clear(const struct tcp_table *table, struct endpoint listener) {
    for (const struct tcp_socket *it = table->items; it < tcp_table_end(table); it++)
        if (!it->inode && is_in_the_way(it, listener))
            displace(it);
}
