/* TCP and Unix addresses, as people type them. */
#pragma once

#include <stdbool.h>
#include <sys/socket.h>

#include "tools/snapctl/serve/event_loop.h"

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
 * A Unix socket is unix:PATH, or a path that starts with / or a dot. A failure starts with
 * `option`. */
int addresses_parse(const char *option, const char *text, struct addresses *ret_addresses);

/* 0 for a Unix socket. */
unsigned address_port(const struct address *address);

/* Whether both are one place. Port 0 is a new one each time. */
bool addresses_are_one(const struct addresses *first, const struct addresses *second);

struct endpoint_text endpoint_text(const struct address *address);

/* Where a socket is bound. */
struct endpoint_text socket_text(int fd);

/* Listens on the first that this host has. The socket does not block. A Unix socket takes the
 * place of one on which nothing listens. */
int addresses_listen(const struct addresses *addresses, int *ret_fd);

/* Also removes a Unix socket's file, unless another process still has the socket. */
void listener_close(struct watch *listener);

/* Fails if something listens on one of them, or none is this host's. It connects to nothing. */
int addresses_check_free(const struct addresses *addresses);
