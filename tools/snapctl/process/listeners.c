#include "tools/snapctl/process/listeners.h"

#include <arpa/inet.h>
#include <errno.h>
#include <libgen.h>
#include <net/if.h>
#include <netdb.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/permissions.h"
#include "tools/snapctl/criu/image_edit.h"
#include "tools/snapctl/process/interfaces.h"
#include "tools/snapctl/snapshot/metadata.h"

#define IN_USE "which is in use, perhaps by the original or another copy; end that"
#define DRIVERS_NAME "cuda-uvmfd-" /* which each copy gets anew */

/* A port, or else a Unix socket's path. In an abstract one, '@' stands for the leading NUL. */
struct listener {
    const char *host, *port;
    const char *interface; /* which had that address, if it is the host's own */
    const char *device;    /* of SO_BINDTODEVICE */
    const char *peer;      /* of a UDP socket that is connected */
    int type, only_v6, shares_port;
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
        return metadata_unpack(json, "a listener", "{s?i}", "type", &listener->type);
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
    if (*name ? access(process_path(pid, "root%s", path).text, F_OK) < 0
              : strlen(path) != length || text_starts_with(name + 1, DRIVERS_NAME))
        return NULL;
    json_t *json = must(json_pack("{so si}", "path", path_json(path), "type", type));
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
    struct in6_addr own = ip_address_of(address);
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

/* Where it was bound, and where a copy's will be. */
struct binding {
    struct sockaddr_storage address;
    socklen_t size;
    struct address_move move;
};

static int find_binding(const struct listener *listener, const struct ifaddrs *interfaces,
                        struct binding *binding) {
    struct addrinfo *found, hints = {.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV};
    if (getaddrinfo(listener->host, listener->port, &hints, &found))
        return fail(OUTCOME_DAMAGED, "the snapshot's metadata has a malformed address");
    struct in6_addr old = ip_address_of(found->ai_addr), new = old;
    bool is_v4 = found->ai_family == AF_INET;
    *binding = (struct binding){.size = found->ai_addrlen, .move.word_count = is_v4 ? 1 : 4};
    memcpy(&binding->address, found->ai_addr, found->ai_addrlen);
    freeaddrinfo(found);
    if (listener->interface && !interface_with(interfaces, &old) &&
        !interfaces_find_like(interfaces, listener->interface, &new))
        return fail(OUTCOME_REFUSED,
                    "the process has a socket on %s, the address of %s, and this host has none "
                    "that clearly takes its place; have it listen on every address",
                    listener->host, listener->interface);
    size_t size = binding->move.word_count * sizeof(uint32_t), start = sizeof old - size;
    memcpy(binding->move.from, old.s6_addr + start, size);
    memcpy(binding->move.to, new.s6_addr + start, size);
    memcpy(is_v4 ? (void *)&((struct sockaddr_in *)&binding->address)->sin_addr
                 : &((struct sockaddr_in6 *)&binding->address)->sin6_addr,
           binding->move.to, size);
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

static int check_port(const struct listener *listener, const struct ifaddrs *interfaces) {
    struct binding binding;
    TRY(find_binding(listener, interfaces, &binding));
    if (listener->device && !if_nametoindex(listener->device))
        return fail(OUTCOME_REFUSED,
                    "the process has a socket on the interface %s, which this host lacks",
                    listener->device);
    if (listener->interface && listener->peer && !has_route(listener->peer))
        return fail(OUTCOME_REFUSED,
                    "the process has a UDP socket to %s, for which this host has no route",
                    listener->peer);
    AUTO_CLOSE int fd = socket(binding.address.ss_family, listener->type | SOCK_CLOEXEC, 0);
    int reuses = listener->type == SOCK_STREAM || listener->shares_port;
    (void)setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &reuses, sizeof reuses);
    (void)setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &listener->only_v6, sizeof(int));
    if (listener->shares_port || bind(fd, (struct sockaddr *)&binding.address, binding.size) == 0 ||
        errno != EADDRINUSE)
        return 0;
    return fail(OUTCOME_REFUSED,
                "the process listens on port %s of %s, " IN_USE
                ", or restore in another network namespace. A connection that has just closed can "
                "also hold a port, for a minute",
                listener->port, listener->host);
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

static bool is_name_free(const char *name, int type) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    size_t length = MIN(strlen(name), sizeof address.sun_path);
    memcpy(address.sun_path + 1, name + 1, length - 1);
    AUTO_CLOSE int fd = socket(AF_UNIX, type | SOCK_CLOEXEC, 0);
    return bind(fd, (struct sockaddr *)&address, sizeof(sa_family_t) + length) == 0 ||
           errno != EADDRINUSE;
}

static int check_path(const struct listener *listener) {
    if (*listener->path == '/')
        TRY(path_check_writable(listener->path));
    if (*listener->path == '@' ? is_name_free(listener->path, listener->type)
                               : is_path_free(listener->path))
        return 0;
    return fail(OUTCOME_REFUSED,
                "the process listens on %s, " IN_USE ", or restore in another container",
                listener->path);
}

void listeners_check(const json_t *metadata, struct causes *causes) {
    AUTO_INTERFACES struct ifaddrs *interfaces = interfaces_read(getpid());
    const json_t *section = json_object_get(metadata, "addresses");
    for (size_t i = 0; i < json_array_size(section); i++) {
        CLEANUP(listener_free) struct listener listener = {0};
        int result = listener_from_json(json_array_get(section, i), &listener);
        if (result == 0)
            result = listener.path ? check_path(&listener) : check_port(&listener, interfaces);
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

static int restore_port(const struct listener *listener, const struct ifaddrs *interfaces,
                        int image_folder) {
    struct binding binding;
    TRY(find_binding(listener, interfaces, &binding));
    if (memcmp(binding.move.from, binding.move.to, sizeof binding.move.to) == 0)
        return 0;
    char host[INET6_ADDRSTRLEN];
    print_warning("this host lacks the address %s, so port %s moves to %s", listener->host,
                  listener->port,
                  inet_ntop(binding.address.ss_family, binding.move.to, host, sizeof host));
    return image_edit_move_address(image_folder, &binding.move);
}

int listeners_restore(const json_t *metadata, int image_folder) {
    raise_loopback();
    AUTO_INTERFACES struct ifaddrs *interfaces = interfaces_read(getpid());
    const json_t *section = json_object_get(metadata, "addresses");
    for (size_t i = 0; i < json_array_size(section); i++) {
        CLEANUP(listener_free) struct listener listener = {0};
        TRY(listener_from_json(json_array_get(section, i), &listener));
        if (!listener.path)
            TRY(restore_port(&listener, interfaces, image_folder));
        else if (*listener.path == '/')
            (void)make_node(listener.owner, dirname(listener.path), S_IFDIR, NULL);
    }
    return 0;
}
