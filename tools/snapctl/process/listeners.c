#include "tools/snapctl/process/listeners.h"

#include <arpa/inet.h>
#include <errno.h>
#include <libgen.h>
#include <net/if.h>
#include <netdb.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "common/protocol/address_move.h"
#include "common/protocol/thread_signal.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/permissions.h"
#include "tools/snapctl/criu/image_edit.h"
#include "tools/snapctl/process/closed_connections.h"
#include "tools/snapctl/process/interfaces.h"
#include "tools/snapctl/process/reseed.h"
#include "tools/snapctl/snapshot/metadata.h"

#define IN_USE "which is in use, perhaps by the original or another copy; end that"
#define DRIVERS_NAME "cuda-uvmfd-" /* which each copy gets anew */
#define CLOSING_MS 2000            /* for a peer to acknowledge a close */

/* A port, or else a Unix socket's path. In an abstract one, '@' stands for the leading NUL. */
struct listener {
    const char *host, *port;
    const char *interface; /* which had that address, if it is the host's own */
    const char *device;    /* of SO_BINDTODEVICE */
    const char *peer;      /* of a UDP socket that is connected */
    int type, only_v6, shares_port;
    int padding; /* the NULs that end an abstract name, as they do NCCL's */
    char *path;
    json_t *owner; /* for permissions.h, about the path's folder */
};

static void listener_free(struct listener *listener) {
    free(listener->path);
}

static int listener_from_json(json_t *json, struct listener *listener) {
    *listener = (struct listener){
        .path = path_from_json(json_object_get(json, "path")), .owner = json, .type = SOCK_STREAM};
    if (listener->path)
        return metadata_unpack(json, "a listener", "{s?i s?i}", "type", &listener->type, "padding",
                               &listener->padding);
    return metadata_unpack(json, "a listener", "{ss ss sb s?i s?b s?s s?s s?s}", "host",
                           &listener->host, "port", &listener->port, "only_v6", &listener->only_v6,
                           "type", &listener->type, "shares_port", &listener->shares_port,
                           "interface", &listener->interface, "device", &listener->device, "peer",
                           &listener->peer);
}

static json_t *describe_path(const struct file_ref *ref, const struct sockaddr_un *address,
                             size_t length, int type) {
    pid_t pid = ref->process->pid;
    const char *name = address->sun_path;
    char folder[PATH_MAX] = "";
    bool relative = *name && *name != '/' &&
                    readlink(process_path(pid, "cwd").text, folder, sizeof folder - 1) > 0;
    AUTO_FREE char *path = *name ? text_format("%s%s%s", folder, relative ? "/" : "", name)
                                 : text_format("@%s", name + 1);
    size_t padding = *name ? 0 : length - MIN(strlen(path), length);
    if (*name
            ? access(process_path(pid, "root%s", path).text, F_OK) < 0
            : !length ||
                  memcmp(name + length - padding, (struct sockaddr_un){0}.sun_path, padding) != 0 ||
                  text_starts_with(name + 1, DRIVERS_NAME))
        return NULL;
    json_t *json =
        must(json_pack("{so si sI}", "path", path_json(path), "type", type, "padding", padding));
    owner_describe(ref->process, NULL, json);
    struct statx status;
    if (*name && statx(AT_FDCWD, process_path(pid, "root%s", dirname(path)).text, 0,
                       STATX_BASIC_STATS, &status) == 0)
        permissions_describe(ref->process, path, &status, json);
    return json;
}

/* A copy's connections are closed, so their addresses do not matter. */
static json_t *describe(const struct file_ref *ref, const struct ifaddrs *interfaces) {
    AUTO_CLOSE int fd = file_ref_borrow(ref);
    struct sockaddr_storage storage = {0}, peer;
    struct sockaddr *address = (struct sockaddr *)&storage;
    socklen_t size = sizeof storage;
    int type = file_ref_socket_option(ref, SO_TYPE), only_v6 = 0;
    if (getsockname(fd, address, &size) < 0 ||
        (type != SOCK_DGRAM &&
         getsockopt(fd, SOL_SOCKET, SO_PEERNAME, &peer, &(socklen_t){sizeof peer.ss_family}) == 0))
        return NULL;
    if (address->sa_family == AF_UNIX)
        return describe_path(ref, (struct sockaddr_un *)address, size - sizeof(sa_family_t), type);

    char host[NI_MAXHOST], port[NI_MAXSERV], device[IFNAMSIZ] = "";
    if (getnameinfo(address, size, host, sizeof host, port, sizeof port,
                    NI_NUMERICHOST | NI_NUMERICSERV))
        return NULL;
    host[strcspn(host, "%")] = '\0';
    char peer_host[NI_MAXHOST] = "";
    if (getpeername(fd, (struct sockaddr *)&peer, &size) == 0)
        (void)getnameinfo((struct sockaddr *)&peer, size, peer_host, sizeof peer_host, NULL, 0,
                          NI_NUMERICHOST);
    (void)getsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &only_v6, &(socklen_t){sizeof only_v6});
    (void)getsockopt(fd, SOL_SOCKET, SO_BINDTODEVICE, device, &(socklen_t){sizeof device});
    bool shares_port = file_ref_socket_option(ref, SO_REUSEPORT) > 0 ||
                       (type != SOCK_STREAM && file_ref_socket_option(ref, SO_REUSEADDR) > 0);
    struct in6_addr own = endpoint_of(address).host;
    return json_pack("{ss ss sb si sb ss* ss* ss*}", "host", host, "port", port, "only_v6", only_v6,
                     "type", type, "shares_port", shares_port, "interface",
                     interface_with(interfaces, &own), "device", *device ? device : NULL, "peer",
                     *peer_host ? peer_host : NULL);
}

void listeners_dump(const struct tree *tree, json_t *metadata) {
    AUTO_INTERFACES struct ifaddrs *interfaces = interfaces_read(tree->processes.items->pid);
    json_t *section = json_array();
    AUTO_JSON json_t *seen = json_object(); /* forked workers have them all too */
    for (const struct file_ref *ref = tree->refs; ref < tree_end(tree); ref++) {
        struct short_text inode = number_text(ref->status.stx_ino);
        if (ref->fd < 0 || !S_ISSOCK(ref->status.stx_mode) || json_object_get(seen, inode.text))
            continue;
        json_put(seen, inode.text, json_true());
        json_add(section, describe(ref, interfaces));
    }
    json_put(metadata, "addresses", section);
}

/* What the listeners of one dump share, when they are checked or restored. */
struct network {
    struct ifaddrs *interfaces;
    struct tcp_table table; /* which is slow to read, and so is empty until a port is in use */
};

static void network_free(struct network *network) {
    interfaces_free(&network->interfaces);
    tcp_table_free(&network->table);
}

/* Where it was bound, and where a copy's will be. */
struct binding {
    struct endpoint from, to;
    struct sockaddr_storage address; /* the latter */
    socklen_t size;
};

/* Only the program knows an ephemeral port, so its own processes are what must reach it. */
static int find_binding(const struct listener *listener, const struct ifaddrs *interfaces,
                        struct binding *binding) {
    struct addrinfo *found, hints = {.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV};
    if (getaddrinfo(listener->host, listener->port, &hints, &found))
        return fail(OUTCOME_DAMAGED, "the snapshot's metadata has a malformed address");
    struct endpoint old = endpoint_of(found->ai_addr);
    *binding = (struct binding){old, old, .size = found->ai_addrlen};
    memcpy(&binding->address, found->ai_addr, found->ai_addrlen);
    freeaddrinfo(found);
    bool is_internal = listener->type == SOCK_STREAM && old.port >= FIRST_EPHEMERAL_PORT;
    if (listener->interface && !interface_with(interfaces, &old.host) &&
        !interfaces_find_like(interfaces, listener->interface, &binding->to.host) &&
        !(is_internal && interfaces_find_loopback(&binding->to.host)))
        return fail(OUTCOME_REFUSED,
                    "the process has a socket on %s, the address of %s, and this host has none "
                    "that clearly takes its place; have it listen on every address",
                    listener->host, listener->interface);
    address_set_host(&binding->address, &binding->to.host);
    return 0;
}

/* Connecting a datagram socket sends nothing. */
static bool has_route(const char *host) {
    struct addrinfo *found, hints = {.ai_flags = AI_NUMERICHOST};
    if (getaddrinfo(host, "1", &hints, &found))
        return true;
    AUTO_CLOSE int fd = socket(found->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    bool is_cut_off = connect(fd, found->ai_addr, found->ai_addrlen) < 0 && errno == ENETUNREACH;
    freeaddrinfo(found);
    return !is_cut_off;
}

static bool is_port_free(const struct listener *listener, const struct binding *binding) {
    AUTO_CLOSE int fd = socket(binding->address.ss_family, listener->type | SOCK_CLOEXEC, 0);
    int reuses = listener->type == SOCK_STREAM;
    (void)setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &reuses, sizeof reuses);
    (void)setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &listener->only_v6, sizeof(int));
    return listener->shares_port ||
           bind(fd, (const struct sockaddr *)&binding->address, binding->size) == 0 ||
           errno != EADDRINUSE;
}

static bool can_be_freed(const struct listener *listener, const struct binding *binding,
                         struct network *network) {
    if (!network->table.count)
        network->table = tcp_table_read(getpid());
    return listener->type == SOCK_STREAM &&
           closed_connections_alone_hold(&network->table, binding->to);
}

static int refuse_port(const struct listener *listener) {
    return fail(OUTCOME_REFUSED,
                "the process listens on port %s of %s, " IN_USE
                ", or restore in another network namespace",
                listener->port, listener->host);
}

static int check_port(const struct listener *listener, struct network *network) {
    struct binding binding;
    TRY(find_binding(listener, network->interfaces, &binding));
    if (listener->device && !if_nametoindex(listener->device))
        return fail(OUTCOME_REFUSED,
                    "the process has a socket on the interface %s, which this host lacks",
                    listener->device);
    if (listener->interface && listener->peer && !has_route(listener->peer))
        return fail(OUTCOME_REFUSED,
                    "the process has a UDP socket to %s, for which this host has no route",
                    listener->peer);
    if (is_port_free(listener, &binding) || can_be_freed(listener, &binding, network))
        return 0;
    /* The last such connection may have gone before the table was read. */
    return is_port_free(listener, &binding) ? 0 : refuse_port(listener);
}

/* Connecting a datagram socket tells whether anyone is there, and disturbs no one. */
static bool is_path_free(const char *path) {
    AUTO_CLOSE int file = open(path, O_PATH | O_CLOEXEC);
    struct stat status;
    if (fstat(file, &status) < 0)
        return true;
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    (void)snprintf(address.sun_path, sizeof address.sun_path, "/proc/self/fd/%d", file);
    AUTO_CLOSE int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    return S_ISSOCK(status.st_mode) &&
           connect(fd, (struct sockaddr *)&address, sizeof address) < 0 && errno == ECONNREFUSED;
}

static bool is_name_free(const struct listener *listener) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    size_t length = MIN(strlen(listener->path), sizeof address.sun_path);
    memcpy(address.sun_path + 1, listener->path + 1, length - 1);
    length = MIN(length + (size_t)listener->padding, sizeof address.sun_path);
    AUTO_CLOSE int fd = socket(AF_UNIX, listener->type | SOCK_CLOEXEC, 0);
    return bind(fd, (struct sockaddr *)&address, sizeof(sa_family_t) + length) == 0 ||
           errno != EADDRINUSE;
}

static int check_path(const struct listener *listener) {
    if (*listener->path == '/')
        TRY(path_check_writable(listener->path));
    if (*listener->path == '@' ? is_name_free(listener) : is_path_free(listener->path))
        return 0;
    return fail(OUTCOME_REFUSED,
                "the process listens on %s, " IN_USE ", or restore in another container",
                listener->path);
}

void listeners_check(const json_t *metadata, struct causes *causes) {
    CLEANUP(network_free) struct network network = {.interfaces = interfaces_read(getpid())};
    const json_t *section = json_object_get(metadata, "addresses");
    for (size_t i = 0; i < json_array_size(section); i++) {
        CLEANUP(listener_free) struct listener listener = {0};
        int result = listener_from_json(json_array_get(section, i), &listener);
        if (result == 0)
            result = listener.path ? check_path(&listener) : check_port(&listener, &network);
        causes_add(causes, result);
    }
}

static void raise_loopback(void) {
    AUTO_CLOSE int fd = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    struct ifreq request = {.ifr_name = "lo"};
    if (ioctl(fd, SIOCGIFFLAGS, &request) == 0 && !(request.ifr_flags & IFF_UP)) {
        request.ifr_flags |= IFF_UP;
        (void)ioctl(fd, SIOCSIFFLAGS, &request);
    }
}

static int free_port(const struct listener *listener, const struct binding *binding,
                     struct network *network) {
    uint64_t deadline_ns = monotonic_ns() + CLOSING_MS * NS_PER_MS;
    for (bool is_first = true; !is_port_free(listener, binding); is_first = false) {
        if (monotonic_ns() > deadline_ns)
            return refuse_port(listener);
        if (!is_first) {
            sleep_ns(5 * NS_PER_MS);
            tcp_table_free(&network->table);
        }
        if (can_be_freed(listener, binding, network))
            closed_connections_clear(&network->table, binding->to);
    }
    return 0;
}

/* `moved` has the addresses that earlier calls have moved. */
static int restore_port(const struct listener *listener, struct network *network, json_t *moved,
                        int image_folder) {
    struct binding binding;
    TRY(find_binding(listener, network->interfaces, &binding));
    TRY(free_port(listener, &binding, network));
    if (endpoints_are_equal(binding.from, binding.to) || json_object_get(moved, listener->host))
        return 0;
    json_put(moved, listener->host, json_true());
    struct address_move move = {.word_count = binding.address.ss_family == AF_INET ? 1 : 4};
    size_t size = move.word_count * sizeof(uint32_t), start = sizeof binding.to.host - size;
    memcpy(move.from, binding.from.host.s6_addr + start, size);
    memcpy(move.to, binding.to.host.s6_addr + start, size);
    char host[INET6_ADDRSTRLEN];
    print_warning("this host lacks the address %s, so its sockets move to %s", listener->host,
                  inet_ntop(binding.address.ss_family, move.to, host, sizeof host));
    return image_edit_move_address(image_folder, &move);
}

int listeners_restore(const json_t *metadata, int image_folder) {
    raise_loopback();
    CLEANUP(network_free) struct network network = {.interfaces = interfaces_read(getpid())};
    AUTO_JSON json_t *moved = json_object();
    const json_t *section = json_object_get(metadata, "addresses");
    for (size_t i = 0; i < json_array_size(section); i++) {
        CLEANUP(listener_free) struct listener listener = {0};
        TRY(listener_from_json(json_array_get(section, i), &listener));
        if (!listener.path)
            TRY(restore_port(&listener, &network, moved, image_folder));
        else if (*listener.path == '/')
            (void)make_node(listener.owner, dirname(listener.path), S_IFDIR, NULL);
    }
    return 0;
}

static int announce_move(pid_t root, const struct binding *move, uint16_t port, unsigned *serial) {
    const struct endpoint halves[] = {{move->from.host, port}, {move->to.host, port}};
    for (size_t i = 0; i < COUNT_OF(halves); i++) {
        union address_move_signal signal = {{.si_signo = THREAD_SIGNAL,
                                             .si_errno = (int)(*serial)++,
                                             .si_code = ADDRESS_MOVE_CODE}};
        signal.endpoint = halves[i];
        TRY(copy_signal_threads(root, &signal.info));
    }
    return 0;
}

int listeners_announce_moves(const json_t *metadata, pid_t root) {
    AUTO_INTERFACES struct ifaddrs *interfaces = interfaces_read(getpid());
    const json_t *section = json_object_get(metadata, "addresses");
    size_t count = json_array_size(section);
    AUTO_FREE struct binding *all = allocate(count, sizeof *all);
    for (size_t i = 0; i < count; i++) {
        CLEANUP(listener_free) struct listener listener = {0};
        TRY(listener_from_json(json_array_get(section, i), &listener));
        if (!listener.path)
            TRY(find_binding(&listener, interfaces, &all[i]));
    }
    unsigned serial = (unsigned)realtime_ns();
    for (const struct binding *move = all; move < all + count; move++) {
        if (endpoints_are_equal(move->from, move->to))
            continue;
        TRY(announce_move(root, move, 0, &serial));
        for (struct binding *it = all; it < all + count; it++) {
            uint16_t port = it->from.port;
            if (port && port < FIRST_EPHEMERAL_PORT &&
                endpoint_covers(it->from, (struct endpoint){move->from.host, port}))
                TRY(announce_move(root, move, port, &serial));
            if (it != move && IN6_ARE_ADDR_EQUAL(&it->from.host, &move->from.host))
                it->to = it->from; /* so that each address is announced once */
        }
    }
    return 0;
}
