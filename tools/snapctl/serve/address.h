/* TCP addresses, as people type them. */
#pragma once

#include <stdbool.h>
#include <sys/socket.h>

#define ADDRESSES_MAX 4

struct address {
    struct sockaddr_storage storage;
    socklen_t size;
};

/* All that one name stands for, IPv4 first. */
struct addresses {
    struct address items[ADDRESSES_MAX];
    size_t count;
};

/* Used in place, like size_text(). */
struct endpoint_text {
    char text[128];
};

/* 8080, :8080, localhost:8080, [::1]:8080, http://host:8080/. Without a host it is loopback.
 * A failure names the option. */
int addresses_parse(const char *option, const char *text, struct addresses *ret_addresses);

unsigned address_port(const struct address *address);
struct endpoint_text endpoint_text(const struct address *address);

/* Where a socket is bound. */
struct endpoint_text socket_text(int fd);

/* Listens on the first that this host has. The socket does not block. */
int addresses_listen(const struct addresses *addresses, int *ret_fd);

/* Fails if something listens on one of them, or none is this host's. It connects to nothing. */
int addresses_check_free(const struct addresses *addresses);
