#include "tools/snapctl/process/connections_dump.h"

#include <errno.h>
#include <linux/sockios.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>

#include "tools/snapctl/base/output.h"
#include "tools/snapctl/snapshot/metadata.h"

#define SETTLING_MS 1000 /* several times the longest delay of an acknowledgement */

/* Unlike getpeername(), this answers when both ends have been shut down. It wants the exact size.
 */
static int get_peer(int fd, struct sockaddr *ret_address, socklen_t size) {
    return getsockopt(fd, SOL_SOCKET, SO_PEERNAME, ret_address, &size);
}

/* An IPv6 socket may have an IPv4 one for its peer. */
static char *end_text(int fd, bool of_peer) {
    struct sockaddr_storage storage;
    struct sockaddr *address = (struct sockaddr *)&storage;
    socklen_t size = sizeof storage;
    char host[NI_MAXHOST], port[NI_MAXSERV];
    if (getsockname(fd, address, &size) < 0 || (of_peer && get_peer(fd, address, size) < 0) ||
        getnameinfo(address, size, host, sizeof host, port, sizeof port,
                    NI_NUMERICHOST | NI_NUMERICSERV))
        return NULL;
    return text_format("%s %s", text_starts_with(host, "::ffff:") ? host + strlen("::ffff:") : host,
                       port);
}

/* NULL unless it is a TCP connection. */
static char *route_text(const struct file_ref *file_ref, bool reversed) {
    if (file_ref->fd < 0 || !S_ISSOCK(file_ref->status.stx_mode) ||
        file_ref_socket_option(file_ref, SO_PROTOCOL) != IPPROTO_TCP)
        return NULL;
    AUTO_CLOSE int fd = file_ref_borrow(file_ref);
    AUTO_FREE char *from = end_text(fd, reversed), *to = end_text(fd, !reversed);
    return from && to ? text_format("%s %s", from, to) : NULL;
}

static int await_delivery(const struct file_ref *file_ref, uint64_t deadline_ns) {
    AUTO_CLOSE int fd = file_ref_borrow(file_ref);
    for (int unsent = 0; ioctl(fd, SIOCOUTQ, &unsent) == 0 && unsent; sleep_ns(NS_PER_MS))
        if (monotonic_ns() > deadline_ns)
            return fail(OUTCOME_RETRY,
                        "process %d has sent %s on descriptor %d for which its peer has no room "
                        "yet; try again when that has been read",
                        file_ref->process->pid, size_text((uint64_t)unsent).text, file_ref->fd);
    return 0;
}

static bool is_on(int fd, int level, int option) {
    int value = 0;
    return getsockopt(fd, level, option, &value, &(socklen_t){sizeof value}) == 0 && value;
}

static json_t *timeout_json(int fd, int option) {
    struct timeval time = {0};
    (void)getsockopt(fd, SOL_SOCKET, option, &time, &(socklen_t){sizeof time});
    return json_integer(time.tv_sec * US_PER_S + time.tv_usec);
}

static int describe(const struct file_ref *file_ref, const struct file_ref *peer,
                    struct store_writer *writer, json_t *slots) {
    AUTO_CLOSE int fd = file_ref_borrow(file_ref);
    struct tcp_info info;
    struct blob blob;
    int size = 0;
    if (ioctl(fd, SIOCINQ, &size) < 0 ||
        getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info}) < 0)
        return fail_errno(errno, "cannot read a connection of process %d", file_ref->process->pid);
    AUTO_FREE char *unread = allocate((size_t)size + 1, 1);
    if (size && recv(fd, unread, (size_t)size, MSG_PEEK | MSG_DONTWAIT) != size)
        return fail(OUTCOME_RETRY, "cannot read what waits on descriptor %d of process %d",
                    file_ref->fd, file_ref->process->pid);
    TRY(store_writer_add_bytes(writer, unread, (uint64_t)size, &blob));
    json_put(slots, number_text(file_ref->status.stx_ino).text,
             json_pack("{sssososbsbsbsbsososo}", "kind", "link", "inode",
                       json_count(file_ref->status.stx_ino), "peer",
                       json_count(peer->status.stx_ino), "nonblocking",
                       (file_ref_info(file_ref, "flags:") & O_NONBLOCK) != 0, "no_delay",
                       is_on(fd, IPPROTO_TCP, TCP_NODELAY), "keep_alive",
                       is_on(fd, SOL_SOCKET, SO_KEEPALIVE), "shut",
                       info.tcpi_state == TCP_FIN_WAIT2 || info.tcpi_state == TCP_CLOSE,
                       "receive_timeout_us", timeout_json(fd, SO_RCVTIMEO), "send_timeout_us",
                       timeout_json(fd, SO_SNDTIMEO), "unread", blob_json(&blob)));
    return 0;
}

int links_describe(const struct tree *tree, struct store_writer *writer, json_t *slots) {
    AUTO_JSON json_t *routes = json_object();
    for (size_t i = 0; i < tree->count; i++) {
        AUTO_FREE char *route = route_text(&tree->file_refs[i], false);
        if (route)
            json_put(routes, route, json_count(i));
    }
    uint64_t deadline_ns = monotonic_ns() + SETTLING_MS * NS_PER_MS;
    const char *route;
    const json_t *index;
    json_object_foreach(routes, route, index) {
        const struct file_ref *file_ref = &tree->file_refs[json_integer_value(index)];
        AUTO_FREE char *back = route_text(file_ref, true);
        const json_t *found = back ? json_object_get(routes, back) : NULL;
        if (!found || found == index)
            continue;
        const struct file_ref *peer = &tree->file_refs[json_integer_value(found)];
        TRY(await_delivery(peer, deadline_ns));
        TRY(await_delivery(file_ref, deadline_ns));
        TRY(describe(file_ref, peer, writer, slots));
    }
    return 0;
}

void links_abort_on_close(const struct tree *tree, const json_t *section) {
    AUTO_JSON json_t *inodes = json_object();
    for (size_t i = 0; i < json_array_size(section); i++)
        json_put(inodes, number_text(json_number(json_array_get(section, i), "peer")).text,
                 json_true());
    for (const struct file_ref *file_ref = tree->file_refs; file_ref < tree_end(tree); file_ref++) {
        if (!S_ISSOCK(file_ref->status.stx_mode) ||
            !json_object_get(inodes, number_text(file_ref->status.stx_ino).text))
            continue;
        AUTO_CLOSE int fd = file_ref_borrow(file_ref);
        (void)setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){.l_onoff = 1},
                         sizeof(struct linger));
    }
}
