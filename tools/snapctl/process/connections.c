#include "tools/snapctl/process/connections.h"

#include <errno.h>
#include <linux/sockios.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>

#include "tools/snapctl/base/output.h"
#include "tools/snapctl/criu/image_edit.h"
#include "tools/snapctl/snapshot/metadata.h"

#define SETTLING_MS 1000 /* several times the longest delay of an acknowledgement */
#define USUAL_BUFFER_BYTES (32 * KIB)

/* One end of a connection. */
struct end {
    uint64_t inode, peer_inode, receive_timeout_us, send_timeout_us;
    int nonblocking, no_delay, keep_alive, shut;
    struct blob unread;
    const struct end *peer; /* not stored */
};

static json_t *end_to_json(const struct end *end) {
    return json_pack("{ss sI sI sb sb sb sb sI sI so}", "kind", "link", "inode", end->inode, "peer",
                     end->peer_inode, "nonblocking", end->nonblocking, "no_delay", end->no_delay,
                     "keep_alive", end->keep_alive, "shut", end->shut, "receive_timeout_us",
                     end->receive_timeout_us, "send_timeout_us", end->send_timeout_us, "unread",
                     blob_json(&end->unread));
}

static int end_from_json(const json_t *json, struct end *end) {
    json_t *unread;
    TRY(metadata_unpack(json, "a connection", "{sI sI sb sb sb sb sI sI so}", "inode", &end->inode,
                        "peer", &end->peer_inode, "nonblocking", &end->nonblocking, "no_delay",
                        &end->no_delay, "keep_alive", &end->keep_alive, "shut", &end->shut,
                        "receive_timeout_us", &end->receive_timeout_us, "send_timeout_us",
                        &end->send_timeout_us, "unread", &unread));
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
        if (end->inode && !end->peer)
            return fail(OUTCOME_DAMAGED, "the snapshot has half a connection");
    }
    return 0;
}

/* An IPv6 socket may have an IPv4 one for its peer. */
static char *endpoint_text(int fd, bool of_peer) {
    struct sockaddr_storage storage;
    struct sockaddr *address = (struct sockaddr *)&storage;
    socklen_t size = sizeof storage;
    char host[NI_MAXHOST], port[NI_MAXSERV];
    /* Unlike getpeername(), SO_PEERNAME answers after a shutdown. It wants the exact size. */
    if (getsockname(fd, address, &size) < 0 ||
        (of_peer && getsockopt(fd, SOL_SOCKET, SO_PEERNAME, address, &size) < 0) ||
        getnameinfo(address, size, host, sizeof host, port, sizeof port,
                    NI_NUMERICHOST | NI_NUMERICSERV))
        return NULL;
    return text_format("%s %s", text_starts_with(host, "::ffff:") ? host + strlen("::ffff:") : host,
                       port);
}

/* NULL unless it is a TCP connection. */
static char *route_text(const struct file_ref *ref, bool reversed) {
    if (ref->fd < 0 || !S_ISSOCK(ref->status.stx_mode) ||
        file_ref_socket_option(ref, SO_PROTOCOL) != IPPROTO_TCP)
        return NULL;
    AUTO_CLOSE int fd = file_ref_borrow(ref);
    AUTO_FREE char *from = endpoint_text(fd, reversed), *to = endpoint_text(fd, !reversed);
    return from && to ? text_format("%s %s", from, to) : NULL;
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

static bool is_on(int fd, int level, int option) {
    int value = 0;
    return getsockopt(fd, level, option, &value, &(socklen_t){sizeof value}) == 0 && value;
}

static uint64_t timeout_us(int fd, int option) {
    struct timeval time = {0};
    (void)getsockopt(fd, SOL_SOCKET, option, &time, &(socklen_t){sizeof time});
    return (uint64_t)(time.tv_sec * US_PER_S + time.tv_usec);
}

static int describe(const struct file_ref *ref, const struct file_ref *peer,
                    struct store_writer *writer, json_t *slots) {
    AUTO_CLOSE int fd = file_ref_borrow(ref);
    struct tcp_info info;
    int size = 0;
    if (ioctl(fd, SIOCINQ, &size) < 0 ||
        getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info}) < 0)
        return fail_errno(errno, "cannot read a connection of process %d", ref->process->pid);
    AUTO_FREE char *unread = allocate((size_t)size + 1, 1);
    if (size && recv(fd, unread, (size_t)size, MSG_PEEK | MSG_DONTWAIT) != size)
        return fail(OUTCOME_RETRY, "cannot read what waits on descriptor %d of process %d", ref->fd,
                    ref->process->pid);
    struct end end = {
        .inode = ref->status.stx_ino,
        .peer_inode = peer->status.stx_ino,
        .receive_timeout_us = timeout_us(fd, SO_RCVTIMEO),
        .send_timeout_us = timeout_us(fd, SO_SNDTIMEO),
        .nonblocking = (file_ref_info(ref, "flags:") & O_NONBLOCK) != 0,
        .no_delay = is_on(fd, IPPROTO_TCP, TCP_NODELAY),
        .keep_alive = is_on(fd, SOL_SOCKET, SO_KEEPALIVE),
        .shut = info.tcpi_state == TCP_FIN_WAIT2 || info.tcpi_state == TCP_CLOSE,
    };
    TRY(store_writer_add_bytes(writer, unread, (uint64_t)size, &end.unread));
    json_put(slots, number_text(end.inode).text, end_to_json(&end));
    return 0;
}

int connections_dump(const struct tree *tree, struct store_writer *writer, json_t *slots) {
    AUTO_JSON json_t *routes = json_object();
    for (size_t i = 0; i < tree->count; i++) {
        AUTO_FREE char *route = route_text(&tree->refs[i], false);
        if (route)
            json_put(routes, route, json_count(i));
    }
    uint64_t deadline_ns = monotonic_ns() + SETTLING_MS * NS_PER_MS;
    const char *route;
    const json_t *index;
    json_object_foreach(routes, route, index) {
        const struct file_ref *ref = &tree->refs[json_integer_value(index)];
        AUTO_FREE char *back = route_text(ref, true);
        const json_t *found = back ? json_object_get(routes, back) : NULL;
        if (!found || found == index)
            continue;
        const struct file_ref *peer = &tree->refs[json_integer_value(found)];
        TRY(await_delivery(peer, deadline_ns));
        TRY(await_delivery(ref, deadline_ns));
        TRY(describe(ref, peer, writer, slots));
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
                       caller = {0};
    socklen_t size = sizeof address;
    AUTO_CLOSE int listener = new_socket();
    *ret_near = new_socket();
    if (bind(listener, (struct sockaddr *)&address, size) < 0 || listen(listener, 1) < 0 ||
        getsockname(listener, (struct sockaddr *)&address, &size) < 0 ||
        connect(*ret_near, (struct sockaddr *)&address, size) < 0 ||
        getsockname(*ret_near, (struct sockaddr *)&address, &size) < 0 ||
        (*ret_far = accept4(listener, (struct sockaddr *)&caller, &size, SOCK_CLOEXEC)) < 0)
        return fail_errno(errno, "cannot connect the copy's processes to each other");
    if (caller.sin_port != address.sin_port || caller.sin_addr.s_addr != address.sin_addr.s_addr)
        return fail(OUTCOME_RETRY,
                    "another program answered a connection that was meant for the copy");
    return 0;
}

static void set_timeout(int fd, int option, uint64_t time_us) {
    struct timeval time = {(time_t)(time_us / US_PER_S), (suseconds_t)(time_us % US_PER_S)};
    (void)setsockopt(fd, SOL_SOCKET, option, &time, sizeof time);
}

/* Sends what the peer had yet to read. */
static int set_up(struct snapshot *snapshot, int fd, const struct end *end) {
    struct blob blob = end->peer->unread;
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
        if (!end->peer || end->peer < end)
            continue;
        AUTO_CLOSE int near = -1, far = -1;
        TRY(connect_pair(&near, &far));
        TRY(set_up(snapshot, near, end));
        TRY(set_up(snapshot, far, end->peer));
        TRY(rpc_inherit(session, slot_key((unsigned)(end - ends)).text, near));
        TRY(rpc_inherit(session, slot_key((unsigned)(end->peer - ends)).text, far));
    }
    return 0;
}
