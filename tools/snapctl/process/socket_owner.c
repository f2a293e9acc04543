#include "tools/snapctl/process/socket_owner.h"

#include <netinet/tcp.h>
#include <unistd.h>

#include "tools/snapctl/base/folder_listing.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/procfs.h"

/* An IPv4 address is in its mapped form. */
struct endpoint {
    struct in6_addr host;
    unsigned port;
};

static struct in6_addr mapped(uint32_t ipv4) {
    return (struct in6_addr){.s6_addr32 = {0, 0, htonl(0xffff), ipv4}};
}

/* A connection to the address that stands for any goes to loopback. */
static struct endpoint endpoint_of(const void *address) {
    const struct sockaddr_in *v4 = address;
    const struct sockaddr_in6 *v6 = address;
    if (v6->sin6_family == AF_INET)
        return (struct endpoint){mapped(v4->sin_addr.s_addr ?: htonl(INADDR_LOOPBACK)),
                                 ntohs(v4->sin_port)};
    return (struct endpoint){IN6_IS_ADDR_UNSPECIFIED(&v6->sin6_addr) ? in6addr_loopback
                                                                     : v6->sin6_addr,
                             ntohs(v6->sin6_port)};
}

/* "ADDRESS:PORT" in hex, with the address as one or four words in the host's byte order. */
static struct endpoint endpoint_parse(const char *text) {
    struct endpoint endpoint = {0};
    size_t words = MIN(strcspn(text, ":") / 8, 4);
    for (size_t i = 0; i < words; i++)
        endpoint.host.s6_addr32[i] = strtoul(short_text("%.8s", text + 8 * i).text, NULL, 16);
    if (words == 1)
        endpoint.host = mapped(endpoint.host.s6_addr32[0]);
    endpoint.port = strtoul(strchrnul(text, ':') + (strchr(text, ':') != NULL), NULL, 16);
    return endpoint;
}

static bool is_same(struct endpoint a, struct endpoint b) {
    return a.port == b.port && IN6_ARE_ADDR_EQUAL(&a.host, &b.host);
}

static bool takes(struct endpoint listener, struct endpoint wanted) {
    return is_same(listener, wanted) ||
           is_same(listener, (struct endpoint){in6addr_any, wanted.port}) ||
           (IN6_IS_ADDR_V4MAPPED(&wanted.host) &&
            is_same(listener, (struct endpoint){mapped(INADDR_ANY), wanted.port}));
}

/* Adds each socket's name as a link in /proc has it. With no `remote`, it seeks listeners. */
static void read_table(pid_t pid, const char *table, struct endpoint local,
                       const struct endpoint *remote, json_t *sockets) {
    AUTO_FCLOSE FILE *file = process_open(pid, table);
    AUTO_FREE char *line = NULL;
    for (size_t capacity = 0; file && getline(&line, &capacity, file) > 0;) {
        char here[48], there[48], state[4], inode[24];
        if (sscanf(line, "%*s %47s %47s %3s %*s %*s %*s %*s %*s %23s", here, there, state, inode) <
            4)
            continue;
        bool listens = strtol(state, NULL, 16) == TCP_LISTEN;
        bool matches =
            remote ? is_same(endpoint_parse(here), local) && is_same(endpoint_parse(there), *remote)
                   : listens && takes(endpoint_parse(here), local);
        if (matches && strcmp(inode, "0") != 0)
            json_put(sockets, short_text("socket:[%s]", inode).text, json_true());
    }
}

static void drop_those_of(pid_t pid, json_t *sockets) {
    AUTO_LISTING struct listing fds = listing_read(AT_FDCWD, process_path(pid, "fd").text);
    for (int i = 0; i < fds.count; i++) {
        struct short_text target = {0};
        if (readlinkat(fds.fd, fds.entries[i]->d_name, target.text, sizeof target.text - 1) > 0)
            (void)json_object_del(sockets, target.text);
    }
}

static struct socket_owners find(pid_t root, struct endpoint local, const struct endpoint *remote) {
    AUTO_JSON json_t *sockets = json_object();
    read_table(root, "net/tcp", local, remote, sockets);
    read_table(root, "net/tcp6", local, remote, sockets);
    size_t count = json_object_size(sockets);
    CLEANUP(process_list_free) struct process_list all = {0};
    if (count)
        (void)process_list_read(&all);
    for (size_t i = 0; i < all.count; i++)
        if (process_is_under(&all, &all.items[i], root))
            drop_those_of(all.items[i].pid, sockets);
    return (struct socket_owners){count - json_object_size(sockets), json_object_size(sockets)};
}

struct socket_owners socket_find_listeners(pid_t root, const struct sockaddr *address) {
    return find(root, endpoint_of(address), NULL);
}

struct socket_owners socket_find_peer(pid_t root, int fd) {
    struct sockaddr_in6 ours = {0}, theirs = {0};
    (void)getsockname(fd, (struct sockaddr *)&ours, &(socklen_t){sizeof ours});
    (void)getpeername(fd, (struct sockaddr *)&theirs, &(socklen_t){sizeof theirs});
    struct endpoint remote = endpoint_of(&ours);
    return find(root, endpoint_of(&theirs), &remote);
}
