/* An IP address and a port, of either family. */
#pragma once

#include <netinet/in.h>
#include <stdbool.h>

/* The kernel chooses from here on, unless it is set otherwise. */
#define FIRST_EPHEMERAL_PORT 32768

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

/* Changes an address that is of one of the two families. Returns its size. */
static inline socklen_t address_set(void *address, struct endpoint endpoint) {
    union ip_address *ip = address;
    ip->v4.sin_port = htons(endpoint.port); /* which has the same place in both */
    if (ip->any.sa_family == AF_INET) {
        ip->v4.sin_addr.s_addr = endpoint.host.s6_addr32[3];
        return sizeof ip->v4;
    }
    ip->v6.sin6_addr = endpoint.host;
    return sizeof ip->v6;
}

/* Whether it stands for every address of this host, in its family. */
static inline bool host_is_any(const struct in6_addr *host) {
    return IN6_IS_ADDR_UNSPECIFIED(host) || (IN6_IS_ADDR_V4MAPPED(host) && !host->s6_addr32[3]);
}

/* Where a connection to it goes. */
static inline struct endpoint endpoint_destination(struct endpoint endpoint) {
    if (host_is_any(&endpoint.host))
        endpoint.host = IN6_IS_ADDR_V4MAPPED(&endpoint.host) ? ipv4_mapped(htonl(INADDR_LOOPBACK))
                                                             : in6addr_loopback;
    return endpoint;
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
