/* An IP address and a port, of either family. */
#pragma once

#include <netinet/in.h>
#include <stdbool.h>

#define FIRST_EPHEMERAL_PORT                                                                       \
    32768 /* the kernel chooses from here on, unless it is set otherwise                           \
           */

/* An IPv4 address is in its IPv6 form. */
struct endpoint {
    struct in6_addr host;
    uint16_t port;
};

static inline struct in6_addr ipv4_mapped(uint32_t ipv4) {
    return (struct in6_addr){.s6_addr32 = {0, 0, htonl(0xffff), ipv4}};
}

union __attribute__((may_alias)) ip_address {
    struct sockaddr_in6 v6;
    struct sockaddr_in v4;
    struct sockaddr any;
};

/* All zeros for NULL, and for any other family. */
static inline struct endpoint endpoint_of(const void *address) {
    const union ip_address *ip = address;
    if (ip && ip->any.sa_family == AF_INET)
        return (struct endpoint){ipv4_mapped(ip->v4.sin_addr.s_addr), ntohs(ip->v4.sin_port)};
    if (ip && ip->any.sa_family == AF_INET6)
        return (struct endpoint){ip->v6.sin6_addr, ntohs(ip->v6.sin6_port)};
    return (struct endpoint){0};
}

/* Changes the host of an address that is of one of the two families. */
static inline void address_set_host(void *address, const struct in6_addr *host) {
    union ip_address *ip = address;
    if (ip->any.sa_family == AF_INET)
        ip->v4.sin_addr.s_addr = host->s6_addr32[3];
    else
        ip->v6.sin6_addr = *host;
}

static inline bool endpoints_are_equal(struct endpoint a, struct endpoint b) {
    return a.port == b.port && IN6_ARE_ADDR_EQUAL(&a.host, &b.host);
}

/* Whether a socket that is bound to the first may take what is sent to the second. */
static inline bool endpoint_covers(struct endpoint bound, struct endpoint wanted) {
    return endpoints_are_equal(bound, wanted) ||
           endpoints_are_equal(bound, (struct endpoint){in6addr_any, wanted.port}) ||
           (IN6_IS_ADDR_V4MAPPED(&wanted.host) &&
            endpoints_are_equal(bound, (struct endpoint){ipv4_mapped(INADDR_ANY), wanted.port}));
}
