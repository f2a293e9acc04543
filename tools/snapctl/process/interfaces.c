#include "tools/snapctl/process/interfaces.h"

#include <endian.h>
#include <errno.h>

#include "tools/snapctl/base/procfs.h"

static int read_here(void *interfaces) {
    return getifaddrs(interfaces) < 0 ? -errno : 0;
}

struct ifaddrs *interfaces_read(pid_t pid) {
    struct ifaddrs *interfaces = NULL;
    (void)process_run_in_network(pid, read_here, &interfaces);
    return interfaces;
}

void interfaces_free(struct ifaddrs **interfaces) {
    if (*interfaces)
        freeifaddrs(*interfaces);
}

static enum {
    KIND_NONE,
    KIND_V4,
    KIND_V6,
    KIND_LINK_LOCAL
} kind_of(const struct in6_addr *address) {
    if (IN6_IS_ADDR_V4MAPPED(address))
        return address->s6_addr[12] == IN_LOOPBACKNET ? KIND_NONE : KIND_V4;
    if (IN6_IS_ADDR_UNSPECIFIED(address) || IN6_IS_ADDR_LOOPBACK(address))
        return KIND_NONE;
    return IN6_IS_ADDR_LINKLOCAL(address) ? KIND_LINK_LOCAL : KIND_V6;
}

const char *interface_with(const struct ifaddrs *interfaces, const struct in6_addr *address) {
    for (const struct ifaddrs *each = interfaces; each && kind_of(address); each = each->ifa_next) {
        struct in6_addr own = endpoint_of(each->ifa_addr).host;
        if (IN6_ARE_ADDR_EQUAL(&own, address))
            return each->ifa_name;
    }
    return NULL;
}

bool interfaces_find_like(const struct ifaddrs *interfaces, const char *name,
                          struct in6_addr *address) {
    struct in6_addr found = *address;
    size_t count = 0;
    bool is_namesake = false;
    for (const struct ifaddrs *each = interfaces; each && !is_namesake; each = each->ifa_next) {
        struct in6_addr own = endpoint_of(each->ifa_addr).host;
        if (kind_of(&own) != kind_of(address))
            continue;
        found = own;
        is_namesake = strcmp(each->ifa_name, name) == 0;
        count++;
    }
    if (!is_namesake && (count != 1 || kind_of(address) == KIND_LINK_LOCAL))
        return false; /* a link-local one is bound to its interface */
    *address = found;
    return true;
}

/* Each IPv4 address has its own, so that its ports meet no others there. */
bool interfaces_find_loopback(struct in6_addr *address) {
    if (kind_of(address) == KIND_V4)
        address->s6_addr[12] = IN_LOOPBACKNET;
    else if (kind_of(address) == KIND_V6)
        *address = in6addr_loopback;
    return kind_of(address) == KIND_NONE;
}

/* The kernel gives a filter only to a member. */
static bool is_member(int fd, unsigned interface, const void *group, socklen_t size) {
    return getsourcefilter(fd, interface, group, size, &(uint32_t){0}, &(uint32_t){0}, NULL) == 0;
}

/* In igmp, an interface's line starts with its index, and each of its groups' with a tab. In igmp6,
 * a line reads "INDEX NAME GROUP". */
bool socket_is_in_a_group(pid_t pid, int fd) {
    AUTO_FCLOSE FILE *v4 = process_open(pid, "net/igmp"), *v6 = process_open(pid, "net/igmp6");
    char line[256], high[17], low[17];
    bool found = false;
    for (unsigned interface = 0; v4 && fgets(line, sizeof line, v4);) {
        struct sockaddr_in group = {AF_INET, .sin_addr.s_addr = (uint32_t)strtoul(line, NULL, 16)};
        if (*line == '\t')
            found |= is_member(fd, interface, &group, sizeof group);
        else
            interface = (unsigned)strtoul(line, NULL, 10);
    }
    while (v6 && fgets(line, sizeof line, v6) && sscanf(line, "%*s %*s %16s%16s", high, low) == 2) {
        struct sockaddr_in6 group = {.sin6_family = AF_INET6};
        uint64_t halves[] = {htobe64(strtoull(high, NULL, 16)), htobe64(strtoull(low, NULL, 16))};
        memcpy(&group.sin6_addr, halves, sizeof halves);
        found |= is_member(fd, (unsigned)strtoul(line, NULL, 10), &group, sizeof group);
    }
    return found;
}
