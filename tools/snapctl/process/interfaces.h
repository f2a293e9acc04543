/* Which network interface has which address. IPv4 addresses are in their IPv6 form. */
#pragma once

#include <ifaddrs.h>

#include "common/base/endpoint.h"
#include "common/base/util.h"

#define AUTO_INTERFACES CLEANUP(interfaces_free)

/* Those of the process's network namespace; NULL if they cannot be read. */
struct ifaddrs *interfaces_read(pid_t pid);
void interfaces_free(struct ifaddrs **interfaces);

/* NULL if none has it, and for a loopback address, which every host has. */
const char *interface_with(const struct ifaddrs *interfaces, const struct in6_addr *address);

/* Finds this host's counterpart of an address that the named interface had: the first of its kind
 * on the interface of that name, or else the only one. */
bool interfaces_find_like(const struct ifaddrs *interfaces, const char *name,
                          struct in6_addr *address);

/* Replaces it with a loopback address of its family, unless it is link-local. */
bool interfaces_find_loopback(struct in6_addr *address);

/* Whether the socket has joined one of the multicast groups of the process's network. */
bool socket_is_in_a_group(pid_t pid, int fd);
