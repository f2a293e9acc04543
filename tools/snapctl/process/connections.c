#include "tools/snapctl/process/connections.h"

#include <arpa/inet.h>
#include <errno.h>
#include <linux/sockios.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>

#include "tools/snapctl/base/caller.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/criu/image_edit.h"
#include "tools/snapctl/process/listener_record.h"
#include "tools/snapctl/process/tcp_table.h"
#include "tools/snapctl/snapshot/metadata.h"

#define SETTLING_MS 1000 /* several times the longest delay of an acknowledgement */
#define USUAL_BUFFER_BYTES (32 * KIB)

#ifndef SO_BUF_LOCK /* Linux 5.14 */
#define SO_BUF_LOCK 72
#endif

/* Those that an end's "options" may have, by name. A buffer's size counts only if it is locked. */
#define OPTION(level, name, ...)                                                                   \
    { #name, level, .number = name, __VA_ARGS__ }
static const struct option {
    const char *name;
    int level, number;
    int buffer_lock, forcing_number;
} options[] = {
    OPTION(SOL_SOCKET, SO_SNDBUF, 1, SO_SNDBUFFORCE),
    OPTION(SOL_SOCKET, SO_RCVBUF, 2, SO_RCVBUFFORCE),
    OPTION(SOL_SOCKET, SO_LINGER),
    OPTION(SOL_SOCKET, SO_OOBINLINE),
    OPTION(SOL_SOCKET, SO_RCVLOWAT),
    OPTION(SOL_SOCKET, SO_ZEROCOPY),
    OPTION(IPPROTO_TCP, TCP_CORK),
    OPTION(IPPROTO_TCP, TCP_KEEPCNT),
    OPTION(IPPROTO_TCP, TCP_KEEPIDLE),
    OPTION(IPPROTO_TCP, TCP_KEEPINTVL),
    OPTION(IPPROTO_TCP, TCP_NOTSENT_LOWAT),
    OPTION(IPPROTO_TCP, TCP_USER_TIMEOUT),
};

/* One end of a connection. Its peer's inode is 0 if that has been closed. */
struct end {
    uint64_t inode, peer_inode, receive_timeout_us, send_timeout_us;
    int nonblocking, no_delay, keep_alive, shut;
    json_t *options;
    struct blob unread;
    const struct end *peer; /* not stored */
};

static json_t *end_to_json(const struct end *end) {
    return json_pack("{ss sI sI sb sb sb sb sI sI sO so}", "kind", "link", "inode", end->inode,
                     "peer", end->peer_inode, "nonblocking", end->nonblocking, "no_delay",
                     end->no_delay, "keep_alive", end->keep_alive, "shut", end->shut,
                     "receive_timeout_us", end->receive_timeout_us, "send_timeout_us",
                     end->send_timeout_us, "options", end->options, "unread",
                     blob_json(&end->unread));
}

static int end_from_json(const json_t *json, struct end *end) {
    json_t *unread;
    TRY(metadata_unpack(json, "a connection", "{sI sI sb sb sb sb sI sI s?o so}", "inode",
                        &end->inode, "peer", &end->peer_inode, "nonblocking", &end->nonblocking,
                        "no_delay", &end->no_delay, "keep_alive", &end->keep_alive, "shut",
                        &end->shut, "receive_timeout_us", &end->receive_timeout_us,
                        "send_timeout_us", &end->send_timeout_us, "options", &end->options,
                        "unread", &unread));
    return blob_from_json(unread, &end->unread);
}

/* Gives an end for each slot, to be freed whatever the result. Other kinds of slot have no peer. */
static int read_ends(const json_t *metadata, struct end **ret_ends, size_t *ret_count) {
    const json_t *section = json_object_get(metadata, "streams");
    size_t count = *ret_count = json_array_size(section);
    struct end *ends = *ret_ends = allocate(count, sizeof *ends);
    for (size_t i = 0; i < count; i++)
        if (json_object_get(json_array_get(section, i), "peer"))
            TRY(end_from_json(json_array_get(section, i), &ends[i]));
    for (struct end *end = ends; end < ends + count; end++) {
        for (const struct end *other = ends; end->inode && other < ends + count; other++)
            if (other != end && other->inode == end->peer_inode && other->peer_inode == end->inode)
                end->peer = other;
        if (end->peer_inode && !end->peer)
            return fail(OUTCOME_DAMAGED, "the snapshot has half a connection");
    }
    return 0;
}

/* False unless it is a TCP socket. A listener's remote end is all zeros. */
static bool read_socket(const struct file_ref *ref, struct tcp_socket *ret_socket) {
    if (ref->fd < 0 || !S_ISSOCK(ref->status.stx_mode) ||
        file_ref_socket_option(ref, SO_PROTOCOL) != IPPROTO_TCP)
        return false;
    AUTO_CLOSE int fd = file_ref_borrow(ref);
    union ip_address local = {0}, remote = {0};
    struct tcp_info info = {0};
    socklen_t size = sizeof local;
    (void)getsockname(fd, &local.any, &size);
    /* Unlike getpeername(), SO_PEERNAME answers after a shutdown. It wants the exact size. */
    (void)getsockopt(fd, SOL_SOCKET, SO_PEERNAME, &remote, &size);
    (void)getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
    *ret_socket =
        (struct tcp_socket){endpoint_of(&local), endpoint_of(&remote), info.tcpi_state,
                            .unread = info.tcpi_state == TCP_LISTEN ? info.tcpi_unacked : 0};
    return true;
}

static char *route_text(struct endpoint from, struct endpoint to) {
    char hosts[2][INET6_ADDRSTRLEN];
    return text_format("%s %u %s %u", inet_ntop(AF_INET6, &from.host, hosts[0], sizeof hosts[0]),
                       from.port, inet_ntop(AF_INET6, &to.host, hosts[1], sizeof hosts[1]),
                       to.port);
}

struct known {
    json_t *routes;       /* the index of the tree's descriptor for each */
    json_t *public_ports; /* as keys */
};

/* That index for the other end, or NULL. */
static const json_t *find_peer(const struct known *known, const struct tcp_socket *it) {
    AUTO_FREE char *back = route_text(it->remote, it->local);
    return json_object_get(known->routes, back);
}

/* NCCL connects, sends one message and closes. Nothing then tells who the sender was, but few
 * others connect from this host to an ephemeral port. Every copy would carry out a client's
 * request. */
static bool seems_closed_by_a_rank(const struct known *known, const struct tcp_socket *it) {
    struct in6_addr loopback = ipv4_mapped(htonl(INADDR_LOOPBACK));
    return it->state == TCP_CLOSE_WAIT && it->local.port >= FIRST_EPHEMERAL_PORT &&
           !json_object_get(known->public_ports, number_text(it->local.port).text) &&
           (IN6_ARE_ADDR_EQUAL(&it->local.host, &it->remote.host) ||
            IN6_ARE_ADDR_EQUAL(&it->remote.host, &loopback));
}

/* No one but the program can read what waits in such a connection. */
static int check_unaccepted(const struct file_ref *ref, struct endpoint listener,
                            const struct known *known) {
    AUTO_TCP_TABLE struct tcp_table table = tcp_table_read(ref->process->pid);
    for (const struct tcp_socket *it = table.items; it < tcp_table_end(&table); it++)
        if (!it->inode && it->unread > (it->state == TCP_CLOSE_WAIT) &&
            endpoint_covers(listener, it->local) &&
            (find_peer(known, it) || seems_closed_by_a_rank(known, it)))
            return fail(OUTCOME_RETRY,
                        "process %d has yet to accept a connection to its port %u, in which a "
                        "message waits; try again when it has",
                        ref->process->pid, listener.port);
    return 0;
}

static int await_delivery(const struct file_ref *ref, uint64_t deadline_ns) {
    AUTO_CLOSE int fd = file_ref_borrow(ref);
    for (int unsent = 0; ioctl(fd, SIOCOUTQ, &unsent) == 0 && unsent; sleep_ns(NS_PER_MS))
        if (monotonic_ns() > deadline_ns)
            return fail(OUTCOME_RETRY,
                        "process %d has sent %s on descriptor %d for which its peer has no room "
                        "yet; try again when that has been read",
                        ref->process->pid, size_text((uint64_t)unsent).text, ref->fd);
    return 0;
}

static uint64_t timeout_us(int fd, int option) {
    struct timeval time = {0};
    (void)getsockopt(fd, SOL_SOCKET, option, &time, &(socklen_t){sizeof time});
    return (uint64_t)(time.tv_sec * US_PER_S + time.tv_usec);
}

static uint64_t option_value(int fd, int level, int number) {
    uint64_t value = 0; /* the largest is a struct linger */
    (void)getsockopt(fd, level, number, &value, &(socklen_t){sizeof value});
    return value;
}

/* Those that the program has set. The others follow the settings of the copy's host. */
static json_t *describe_options(int fd) {
    json_t *json = json_object();
    AUTO_CLOSE int fresh = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    for (const struct option *it = options; it < options + COUNT_OF(options); it++) {
        uint64_t value = option_value(fd, it->level, it->number);
        if (it->buffer_lock ? option_value(fd, SOL_SOCKET, SO_BUF_LOCK) & (unsigned)it->buffer_lock
                            : value != option_value(fresh, it->level, it->number))
            json_put(json, it->name, json_count(value));
    }
    return json;
}

static int describe(const struct file_ref *ref, int state, uint64_t peer_inode,
                    struct store_writer *writer, json_t *slots) {
    AUTO_CLOSE int fd = file_ref_borrow(ref);
    AUTO_JSON json_t *its_options = describe_options(fd);
    int size = 0;
    if (ioctl(fd, SIOCINQ, &size) < 0)
        return fail_errno(errno, "cannot read a connection of process %d", ref->process->pid);
    if (!peer_inode && !size)
        return 0;
    AUTO_FREE char *unread = allocate((size_t)size + 1, 1);
    if (size && recv(fd, unread, (size_t)size, MSG_PEEK | MSG_DONTWAIT) != size)
        return fail(OUTCOME_RETRY, "cannot read what waits on descriptor %d of process %d", ref->fd,
                    ref->process->pid);
    struct end end = {
        .inode = ref->status.stx_ino,
        .peer_inode = peer_inode,
        .receive_timeout_us = timeout_us(fd, SO_RCVTIMEO),
        .send_timeout_us = timeout_us(fd, SO_SNDTIMEO),
        .nonblocking = (file_ref_info(ref, "flags:") & O_NONBLOCK) != 0,
        .no_delay = option_value(fd, IPPROTO_TCP, TCP_NODELAY) != 0,
        .keep_alive = option_value(fd, SOL_SOCKET, SO_KEEPALIVE) != 0,
        .shut = state == TCP_FIN_WAIT2 || state == TCP_CLOSE,
        .options = its_options,
    };
    WITH_OWN_FILES;
    TRY(store_writer_add_bytes(writer, unread, (uint64_t)size, &end.unread));
    json_put(slots, number_text(end.inode).text, end_to_json(&end));
    return 0;
}

static int dump_socket(const struct tree *tree, const struct file_ref *ref,
                       const struct known *known, uint64_t deadline_ns, struct store_writer *writer,
                       json_t *slots) {
    struct tcp_socket it = {0};
    (void)read_socket(ref, &it);
    if (it.state == TCP_LISTEN)
        return it.unread ? check_unaccepted(ref, it.local, known) : 0;
    const json_t *found = find_peer(known, &it);
    const struct file_ref *peer = found ? &tree->refs[json_integer_value(found)] : NULL;
    if (!peer || peer == ref)
        return seems_closed_by_a_rank(known, &it) ? describe(ref, it.state, 0, writer, slots) : 0;
    TRY(await_delivery(peer, deadline_ns));
    TRY(await_delivery(ref, deadline_ns));
    (void)read_socket(ref, &it); /* a shutdown may have been on its way */
    return describe(ref, it.state, peer->status.stx_ino, writer, slots);
}

int connections_dump(const struct tree *tree, const json_t *metadata, struct store_writer *writer,
                     json_t *slots) {
    AUTO_JSON json_t *routes = json_object(), *sockets = json_object(),
                     *public_ports = json_object();
    CLEANUP(listeners_free) struct listeners listeners = {0};
    TRY(listeners_read(metadata, &listeners));
    for (const struct listener *it = listeners.items; it < listeners_end(&listeners); it++)
        if (it->host && it->use <= USE_PUBLIC)
            json_put(public_ports, it->name, json_true());
    for (size_t i = 0; i < tree->count; i++) {
        struct tcp_socket it;
        if (!read_socket(&tree->refs[i], &it))
            continue;
        AUTO_FREE char *route = route_text(it.local, it.remote);
        if (it.remote.port)
            json_put(routes, route, json_count(i));
        json_put(sockets, number_text(tree->refs[i].status.stx_ino).text, json_count(i));
    }
    uint64_t deadline_ns = monotonic_ns() + SETTLING_MS * NS_PER_MS;
    const char *inode;
    const json_t *index;
    json_object_foreach(sockets, inode, index) {
        const struct file_ref *ref = &tree->refs[json_integer_value(index)];
        TRY(dump_socket(tree, ref, &(struct known){routes, public_ports}, deadline_ns, writer,
                        slots));
    }
    return 0;
}

void connections_abort_on_close(const struct tree *tree, const json_t *metadata) {
    AUTO_FREE struct end *ends = NULL;
    size_t count;
    (void)read_ends(metadata, &ends, &count);
    for (const struct file_ref *ref = tree->refs; ref < tree_end(tree); ref++) {
        for (size_t i = 0; S_ISSOCK(ref->status.stx_mode) && i < count; i++) {
            if (ends[i].peer_inode != ref->status.stx_ino)
                continue;
            AUTO_CLOSE int fd = file_ref_borrow(ref);
            (void)setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){.l_onoff = 1},
                             sizeof(struct linger));
        }
    }
}

int connections_check(const json_t *metadata) {
    AUTO_FREE struct end *ends = NULL;
    return read_ends(metadata, &ends, &(size_t){0});
}

static void set_option(int fd, int level, int option, int value) {
    (void)setsockopt(fd, level, option, &value, sizeof value);
}

/* Its port must not keep CRIU from binding one that the copy listens on. */
static int new_socket(void) {
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1);
    return fd;
}

static int connect_pair(int *ret_near, int *ret_far) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)},
                       dialer = {0};
    socklen_t size = sizeof address;
    AUTO_CLOSE int listener = new_socket();
    *ret_near = new_socket();
    if (bind(listener, (struct sockaddr *)&address, size) < 0 || listen(listener, 1) < 0 ||
        getsockname(listener, (struct sockaddr *)&address, &size) < 0 ||
        connect(*ret_near, (struct sockaddr *)&address, size) < 0 ||
        getsockname(*ret_near, (struct sockaddr *)&address, &size) < 0 ||
        (*ret_far = accept4(listener, (struct sockaddr *)&dialer, &size, SOCK_CLOEXEC)) < 0)
        return fail_errno(errno, "cannot connect the copy's processes to each other");
    if (dialer.sin_port != address.sin_port || dialer.sin_addr.s_addr != address.sin_addr.s_addr)
        return fail(OUTCOME_RETRY,
                    "another program answered a connection that was meant for the copy");
    return 0;
}

static void set_timeout(int fd, int option, uint64_t time_us) {
    struct timeval time = {(time_t)(time_us / US_PER_S), (suseconds_t)(time_us % US_PER_S)};
    (void)setsockopt(fd, SOL_SOCKET, option, &time, sizeof time);
}

/* The kernel doubles the size that a buffer is given. */
static void set_options(int fd, const json_t *json) {
    for (const struct option *it = options; it < options + COUNT_OF(options); it++) {
        json_int_t value = json_integer_value(json_object_get(json, it->name));
        if (value && it->buffer_lock)
            set_option(fd, it->level, it->forcing_number, (int)(value / 2));
        else if (value)
            (void)setsockopt(fd, it->level, it->number, &value, sizeof value);
    }
}

/* Also sends what the peer had yet to read. */
static int set_up(struct snapshot *snapshot, int fd, const struct end *end, struct blob blob) {
    AUTO_FREE void *unread = NULL;
    TRY(snapshot_load(snapshot, &blob, &unread));
    if (blob.size > USUAL_BUFFER_BYTES)
        set_option(fd, SOL_SOCKET, SO_SNDBUFFORCE, (int)MIN(blob.size + MIB, INT_MAX / 2));
    if (blob.size && send(fd, unread, blob.size, MSG_DONTWAIT | MSG_NOSIGNAL) != (ssize_t)blob.size)
        return fail(OUTCOME_RETRY, "cannot queue the %s that a connection had yet to read",
                    size_text(blob.size).text);
    set_option(fd, IPPROTO_TCP, TCP_NODELAY, end->no_delay);
    set_option(fd, SOL_SOCKET, SO_KEEPALIVE, end->keep_alive);
    set_timeout(fd, SO_RCVTIMEO, end->receive_timeout_us);
    set_timeout(fd, SO_SNDTIMEO, end->send_timeout_us);
    set_options(fd, end->options);
    if (end->shut)
        (void)shutdown(fd, SHUT_WR);
    if (end->nonblocking)
        (void)fcntl(fd, F_SETFL, O_NONBLOCK);
    return 0;
}

int connections_restore(struct snapshot *snapshot, const json_t *metadata,
                        struct rpc_session *session) {
    AUTO_FREE struct end *ends = NULL;
    size_t count;
    TRY(read_ends(metadata, &ends, &count));
    for (const struct end *end = ends; end < ends + count; end++) {
        if (!end->inode || (end->peer && end->peer < end))
            continue;
        AUTO_CLOSE int near = -1, far = -1;
        TRY(connect_pair(&near, &far));
        const struct end *peer = end->peer ?: &(struct end){0};
        TRY(set_up(snapshot, near, end, peer->unread));
        TRY(set_up(snapshot, far, peer, end->unread));
        TRY(rpc_inherit(session, slot_key((unsigned)(end - ends)).text, near));
        if (end->peer)
            TRY(rpc_inherit(session, slot_key((unsigned)(peer - ends)).text, far));
    }
    return 0;
}
