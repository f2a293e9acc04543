#include "tools/snapctl/process/listeners.h"

#include <errno.h>
#include <libgen.h>
#include <net/if.h>
#include <netdb.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "common/protocol/thread_signal.h"
#include "tools/snapctl/base/caller.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/permissions.h"
#include "tools/snapctl/process/address_moves.h"
#include "tools/snapctl/process/closed_connections.h"
#include "tools/snapctl/process/interfaces.h"
#include "tools/snapctl/process/reseed.h"

#define CLOSING_MS 2000 /* for a peer to acknowledge a close */
#define PICKING_TRIES 100

struct request_parts {
    char old[SOCKET_PATH_BYTES];
    const char *new;
    long new_port; /* or -1 */
};

static long parse_port(const char *text) {
    long port = strtol(text, NULL, 10);
    return *text && !text[strspn(text, "0123456789")] && port <= UINT16_MAX ? port : -1;
}

static int parse_request(const char *text, struct request_parts *parts) {
    int length = (int)strcspn(text, "=");
    parts->new = text + length + (text[length] != '\0');
    parts->new_port = parse_port(parts->new);
    (void)snprintf(parts->old, sizeof parts->old, "%.*s", length, text);
    long port = parse_port(parts->old);
    bool is_path = length > 1 && length < SOCKET_PATH_BYTES && (*text == '/' || *text == '@');
    if (is_path ? parts->new_port != 0 && (*parts->new != *text || !parts->new[1])
                : port <= 0 || parts->new_port < 0)
        return fail(OUTCOME_USAGE,
                    "'%s' is not of the form OLD=NEW, such as 8000=8001, 8000=0 or "
                    "/run/a.sock=/run/b.sock",
                    text);
    if (strlen(parts->new) >= sizeof((struct sockaddr_un){0}).sun_path)
        return fail(OUTCOME_USAGE, "'%s' is too long for a socket's path", parts->new);
    if (!is_path)
        COPY_TEXT(parts->old, number_text((uint64_t)port).text);
    return 0;
}

int listeners_check_request(const char *request) {
    return parse_request(request, &(struct request_parts){0});
}

static int refuse_request(const struct listeners *listeners, const char *request, const char *old) {
    char list[FAILURE_TEXT_MAX / 2] = "";
    AUTO_JSON json_t *seen = json_object();
    for (const struct listener *it = listeners->items; it < listeners_end(listeners); it++) {
        size_t used = strlen(list);
        if (listener_is_named(it) && it->use != USE_PRIVATE && !json_object_get(seen, it->name))
            (void)snprintf(list + used, sizeof list - used, "%s%s", used ? ", " : "; it has ",
                           it->name);
        (void)json_object_set_nocheck(seen, it->name, json_true());
    }
    return fail(OUTCOME_USAGE, "--port %s: the dump has no listener on %s%s", request, old, list);
}

/* A UDP port that is shared, as mDNS's is, is of no use under another number. */
static int put_behind_proxy(struct listeners *listeners) {
    for (struct listener *it = listeners->items; it < listeners_end(listeners); it++) {
        it->is_behind_proxy = !it->is_private && it->type == SOCK_STREAM;
        it->is_private |= listener_is_named(it) && (it->type == SOCK_STREAM || !it->shares_port);
    }
    return 0;
}

static int apply_request(struct listeners *listeners, const char *request) {
    if (strcmp(request, LISTENERS_BEHIND_PROXY) == 0)
        return put_behind_proxy(listeners);
    struct request_parts parts;
    TRY(parse_request(request, &parts));
    bool found = false;
    for (struct listener *it = listeners->items; it < listeners_end(listeners); it++) {
        if (!listener_is_named(it) || strcmp(it->name, parts.old) != 0)
            continue;
        if (it->place != PLACE_SAME)
            return fail(OUTCOME_USAGE, "--port moves %s twice", parts.old);
        found = true;
        it->is_private = false;
        it->place = parts.new_port == 0 ? PLACE_ANY : PLACE_ASKED;
        if (parts.new_port > 0)
            it->to.port = (uint16_t)parts.new_port;
        else if (it->place == PLACE_ASKED && strcmp(parts.new, parts.old) != 0)
            it->new_path = must(strdup(parts.new));
    }
    return found ? 0 : refuse_request(listeners, request, parts.old);
}

static bool have_one_place(const struct listener *a, const struct listener *b) {
    if (a->place == PLACE_ANY || b->place == PLACE_ANY || !a->host != !b->host)
        return false;
    return a->host ? a->to.port == b->to.port && a->type == b->type
                   : strcmp(a->new_path ?: a->name, b->new_path ?: b->name) == 0;
}

int listeners_prepare(const json_t *metadata, const char *const *requests, size_t request_count,
                      struct listeners *listeners) {
    TRY(listeners_read(metadata, listeners));
    for (size_t i = 0; i < request_count; i++)
        TRY(apply_request(listeners, requests[i]));
    for (const struct listener *it = listeners->items; it < listeners_end(listeners); it++)
        for (const struct listener *other = listeners->items;
             it->place == PLACE_ASKED && other < listeners_end(listeners); other++)
            if (have_one_place(it, other) && strcmp(it->name, other->name) != 0)
                return fail(OUTCOME_USAGE, "--port would put the listeners on %s and %s together",
                            it->name, other->name);
    return 0;
}

/* What the listeners of one dump share, when they are checked or restored. */
struct network {
    struct ifaddrs *interfaces;
    struct tcp_table table; /* which is slow to read, and so is empty until a port is in use */
    struct address_moves earlier;
};

static void network_free(struct network *network) {
    interfaces_free(&network->interfaces);
    tcp_table_free(&network->table);
    address_moves_free(&network->earlier);
}

/* Only the program knows an ephemeral port, so its own processes are what must reach it. */
static int find_host(struct listener *listener, const struct ifaddrs *interfaces) {
    struct in6_addr *host = &listener->to.host;
    bool is_internal = listener->type == SOCK_STREAM && listener->from.port >= FIRST_EPHEMERAL_PORT;
    if (!listener->interface || interface_with(interfaces, host) ||
        interfaces_find_like(interfaces, listener->interface, host) ||
        (is_internal && interfaces_find_loopback(host)))
        return 0;
    return fail(OUTCOME_REFUSED,
                "the process has a socket on %s, the address of %s, and this host has none that "
                "clearly takes its place; have it listen on every address",
                listener->host, listener->interface);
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

static int check_network(struct listener *listener, const struct ifaddrs *interfaces) {
    TRY(find_host(listener, interfaces));
    if (listener->device && !if_nametoindex(listener->device))
        return fail(OUTCOME_REFUSED,
                    "the process has a socket on the interface %s, which this host lacks",
                    listener->device);
    if (listener->interface && listener->peer && !has_route(listener->peer))
        return fail(OUTCOME_REFUSED,
                    "the process has a UDP socket to %s, for which this host has no route",
                    listener->peer);
    return 0;
}

/* Connecting a datagram socket tells whether anyone is there, and disturbs no one. */
static bool is_path_free(const char *path) {
    AUTO_CLOSE int file = open(path, O_PATH | O_CLOEXEC);
    struct stat status;
    if (fstat(file, &status) < 0)
        return true;
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    COPY_TEXT(address.sun_path, descriptor_path(file).text);
    AUTO_CLOSE int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    return S_ISSOCK(status.st_mode) &&
           connect(fd, (struct sockaddr *)&address, sizeof address) < 0 && errno == ECONNREFUSED;
}

/* Copies share only a public port, and only where the original had it. */
static bool is_free(const struct listener *listener) {
    if (*listener->name == '/')
        return is_path_free(listener->new_path ?: listener->name);
    if (listener->shares_port && !listener->is_private && listener->from.port == listener->to.port)
        return true;
    struct sockaddr_storage address;
    socklen_t size = listener_new_address(listener, &address);
    AUTO_CLOSE int fd = socket(listener->family, listener->type | SOCK_CLOEXEC, 0);
    int reuses = listener->type == SOCK_STREAM && !listener->is_private;
    (void)setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &reuses, sizeof reuses);
    (void)setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &listener->only_v6, sizeof(int));
    return bind(fd, (const struct sockaddr *)&address, size) == 0 || errno != EADDRINUSE;
}

static bool can_be_freed(const struct listener *listener, struct network *network) {
    if (!listener->host || listener->type != SOCK_STREAM)
        return false;
    if (!network->table.count)
        network->table = tcp_table_read(getpid());
    return closed_connections_alone_hold(&network->table, listener->to);
}

/* The last closed connection may have gone before the table was read. */
static bool is_taken(const struct listener *listener, struct network *network) {
    return !is_free(listener) && !can_be_freed(listener, network) && !is_free(listener);
}

static int refuse_taken(const struct listener *listener) {
    const char *kind = listener->host ? "port " : "", *of = listener->host ? " of " : "";
    if (listener->place == PLACE_ASKED)
        return fail(OUTCOME_REFUSED, "--port moves %s to %s%s, which is in use; 0 picks a free one",
                    listener->name, kind,
                    listener->host ? number_text(listener->to.port).text
                                   : listener->new_path ?: listener->name);
    return fail(
        OUTCOME_REFUSED,
        "the process listens on %s%s%s%s, which is in use, perhaps by the original or "
        "another copy; end that, or restore in another %s, or move it with `restore --port`",
        kind, listener->name, of, listener->host ?: "",
        listener->host ? "network namespace" : "container");
}

static int check_path(const struct listener *listener) {
    const char *path = listener->new_path ?: listener->name;
    if (*path != '/' || path_is_under(path, COPY_FOLDER))
        return 0;
    AUTO_FREE char *folder = must(strdup(path));
    if (listener->new_path && access(dirname(folder), F_OK) < 0)
        return fail(OUTCOME_REFUSED, "--port moves %s to %s, whose folder is missing",
                    listener->name, path);
    return path_check_writable(path);
}

/* CRIU would fail on it, since it has the caller's rights. */
static int check_port(const struct listener *listener) {
    struct sockaddr_storage address;
    if (!caller || !listener->host)
        return 0;
    socklen_t size = listener_new_address(listener, &address);
    AUTO_CLOSE int fd = socket(listener->family, listener->type | SOCK_CLOEXEC, 0);
    if (listener->to.port >= IPPORT_RESERVED ||
        bind(fd, (const struct sockaddr *)&address, size) == 0 || errno != EACCES)
        return 0;
    return fail(OUTCOME_REFUSED, "port %u is privileged; move the listener with `restore --port`",
                listener->to.port);
}

static int check_one(struct listener *listener, struct network *network) {
    TRY(check_network(listener, network->interfaces));
    bool moves = listener->place != PLACE_SAME || network->earlier.count ||
                 !endpoints_are_equal(listener->from, listener->to);
    if (listener->place != PLACE_ANY) {
        TRY(check_path(listener));
        TRY(check_port(listener));
        bool must_move = is_taken(listener, network);
        if (must_move && !listener->is_private)
            return refuse_taken(listener);
        moves |= must_move;
    }
    return moves ? address_moves_check() : 0;
}

void listeners_check(const json_t *metadata, const char *const *requests, size_t request_count,
                     struct causes *causes) {
    CLEANUP(network_free) struct network network = {.interfaces = interfaces_read(getpid())};
    CLEANUP(listeners_free) struct listeners listeners = {0};
    int result = listeners_prepare(metadata, requests, request_count, &listeners);
    if (result == 0)
        result = address_moves_read(metadata, &network.earlier);
    causes_add(causes, result);
    for (size_t i = 0; result == 0 && i < listeners.count; i++)
        causes_add(causes, check_one(&listeners.items[i], &network));
}

static void raise_loopback(void) {
    AUTO_CLOSE int fd = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    struct ifreq request = {.ifr_name = "lo"};
    if (ioctl(fd, SIOCGIFFLAGS, &request) == 0 && !(request.ifr_flags & IFF_UP)) {
        request.ifr_flags |= IFF_UP;
        (void)ioctl(fd, SIOCSIFFLAGS, &request);
    }
}

static bool make_free(const struct listener *listener, struct network *network) {
    uint64_t deadline_ns = monotonic_ns() + CLOSING_MS * NS_PER_MS;
    for (bool is_first = true; !is_free(listener); is_first = false) {
        if (!is_first) {
            sleep_ns(5 * NS_PER_MS);
            tcp_table_free(&network->table);
        }
        if (monotonic_ns() > deadline_ns || !can_be_freed(listener, network))
            return is_free(listener);
        closed_connections_clear(&network->table, listener->to);
    }
    return true;
}

static bool is_remembered(const struct listeners *listeners, const struct address_moves *earlier,
                          uint16_t port) {
    bool found = false;
    for (const struct listener *it = listeners->items; it < listeners_end(listeners); it++)
        found |= it->from.port == port || it->to.port == port;
    for (size_t i = 0; i < earlier->count; i++)
        found |= earlier->items[i].from.port == port || earlier->items[i].to.port == port;
    return found;
}

/* It is free on every address. Only CRIU's sockets, which have SO_REUSEADDR, can join ours. */
static int reserve_port(int type, int *ret_fd, uint16_t *ret_port) {
    union ip_address address = {.v6.sin6_family = AF_INET6};
    close_pointed(ret_fd);
    if ((*ret_fd = socket(AF_INET6, type | SOCK_CLOEXEC, 0)) < 0)
        *ret_fd = socket(address.any.sa_family = AF_INET, type | SOCK_CLOEXEC, 0);
    (void)setsockopt(*ret_fd, IPPROTO_IPV6, IPV6_V6ONLY, &(int){0}, sizeof(int));
    if (bind(*ret_fd, &address.any, sizeof address) < 0 ||
        setsockopt(*ret_fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) < 0 ||
        getsockname(*ret_fd, &address.any, &(socklen_t){sizeof address}) < 0)
        return fail(OUTCOME_RETRY, "cannot find a free port for the copy: %s", strerror(errno));
    *ret_port = endpoint_of(&address).port;
    return 0;
}

/* One that takes both families gets IPv4's. A host without ::1 has no IPv6 to be reached by. */
static void keep_to_loopback(struct listener *listener) {
    struct sockaddr_in6 own = {.sin6_family = AF_INET6, .sin6_addr = in6addr_loopback};
    AUTO_CLOSE int fd = socket(AF_INET6, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (!listener->only_v6)
        listener->to.host = ipv4_mapped(htonl(INADDR_LOOPBACK));
    else if (bind(fd, (struct sockaddr *)&own, sizeof own) == 0)
        listener->to.host = in6addr_loopback;
}

/* All with its name go together: both families, and the workers that share a port. */
static int pick_place(struct listeners *listeners, struct listener *listener,
                      const struct address_moves *earlier) {
    uint16_t port = 0;
    for (unsigned tries = 0;
         listener->host && (!port || is_remembered(listeners, earlier, port));) {
        if (++tries > PICKING_TRIES)
            return fail(OUTCOME_RETRY, "cannot find a free port for the copy");
        TRY(reserve_port(listener->type, &listener->reservation, &port));
    }
    AUTO_FREE char *path =
        text_format("%s%d-%s-%td", *listener->name == '@' ? "@gpusnap-moved-" : COPY_FOLDER "/",
                    getpid(), number_text(realtime_ns()).text, listener - listeners->items);
    for (struct listener *it = listeners->items; it < listeners_end(listeners); it++) {
        if (!listener_is_named(it) || strcmp(it->name, listener->name) != 0)
            continue;
        it->place = PLACE_PICKED;
        it->to.port = port;
        if (it->is_behind_proxy && it->host && host_is_any(&it->to.host))
            keep_to_loopback(it);
        it->new_path = it->host ? NULL : must(strdup(path));
    }
    return 0;
}

static int restore_one(struct listeners *listeners, struct listener *listener,
                       struct network *network) {
    TRY(find_host(listener, network->interfaces));
    if (*listener->name == '/' && !path_is_under(listener->name, COPY_FOLDER)) {
        AUTO_FREE char *folder = must(strdup(listener->name));
        (void)make_node(listener->json, dirname(folder), S_IFDIR, NULL);
    }
    if (listener->place == PLACE_PICKED ||
        (listener->place != PLACE_ANY && make_free(listener, network)))
        return 0;
    if (listener->place != PLACE_ANY && !listener->is_private)
        return refuse_taken(listener);
    return pick_place(listeners, listener, &network->earlier);
}

int listeners_restore(const json_t *metadata, struct listeners *listeners, int image_folder) {
    if (!caller)
        raise_loopback();
    CLEANUP(network_free) struct network network = {.interfaces = interfaces_read(getpid())};
    TRY(address_moves_read(metadata, &network.earlier));
    for (struct listener *it = listeners->items; it < listeners_end(listeners); it++)
        TRY(restore_one(listeners, it, &network));
    return address_moves_restore(&network.earlier, listeners, image_folder);
}

int listeners_finish(struct listeners *listeners, pid_t root) {
    for (struct listener *it = listeners->items; it < listeners_end(listeners); it++)
        close_pointed(&it->reservation);
    siginfo_t info = {.si_signo = THREAD_SIGNAL,
                      .si_errno = (int)(realtime_ns() | 1),
                      .si_code = ADDRESS_MOVE_CODE};
    return listeners->have_moved ? copy_signal_threads(root, &info) : 0;
}
