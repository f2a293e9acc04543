#include "tools/snapctl/process/connections_restore.h"

#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <unistd.h>

#include "tools/snapctl/base/output.h"
#include "tools/snapctl/snapshot/metadata.h"

#define USUAL_BUFFER_BYTES (32 * KIB)

static void turn_on(int fd, int level, int option, int value) {
    (void)setsockopt(fd, level, option, &value, sizeof value);
}

/* Its port must not keep CRIU from binding one that the copy listens on. */
static int new_socket(void) {
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    turn_on(fd, SOL_SOCKET, SO_REUSEADDR, 1);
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

static bool has(const json_t *slot, const char *key) {
    return json_is_true(json_object_get(slot, key));
}

static void set_timeout(int fd, int option, uint64_t time_us) {
    struct timeval time = {(time_t)(time_us / US_PER_S), (suseconds_t)(time_us % US_PER_S)};
    (void)setsockopt(fd, SOL_SOCKET, option, &time, sizeof time);
}

/* Sends what the peer had yet to read. */
static int set_up(struct snapshot *snapshot, int fd, const json_t *slot, const json_t *peer) {
    struct blob blob;
    AUTO_FREE void *unread = NULL;
    TRY(blob_from_json(json_object_get(peer, "unread"), &blob));
    TRY(snapshot_load(snapshot, &blob, &unread));
    if (blob.size > USUAL_BUFFER_BYTES)
        turn_on(fd, SOL_SOCKET, SO_SNDBUFFORCE, (int)MIN(blob.size + MIB, INT_MAX / 2));
    if (blob.size && send(fd, unread, blob.size, MSG_DONTWAIT | MSG_NOSIGNAL) != (ssize_t)blob.size)
        return fail(OUTCOME_RETRY, "cannot queue the %s that a connection had yet to read",
                    size_text(blob.size).text);
    turn_on(fd, IPPROTO_TCP, TCP_NODELAY, has(slot, "no_delay"));
    turn_on(fd, SOL_SOCKET, SO_KEEPALIVE, has(slot, "keep_alive"));
    set_timeout(fd, SO_RCVTIMEO, json_number(slot, "receive_timeout_us"));
    set_timeout(fd, SO_SNDTIMEO, json_number(slot, "send_timeout_us"));
    if (has(slot, "shut"))
        (void)shutdown(fd, SHUT_WR);
    if (has(slot, "nonblocking"))
        (void)fcntl(fd, F_SETFL, O_NONBLOCK);
    return 0;
}

static const json_t *peer_of(const json_t *slot, const json_t *section) {
    for (size_t i = 0; i < json_array_size(section); i++) {
        const json_t *other = json_array_get(section, i);
        if (json_number(other, "peer") == json_number(slot, "inode"))
            return other;
    }
    return NULL;
}

int link_open(struct snapshot *snapshot, const json_t *slot, const json_t *section, json_t *waiting,
              int *ret_fd) {
    struct short_text inode = number_text(json_number(slot, "inode"));
    if (json_object_get(waiting, inode.text)) {
        *ret_fd = (int)json_number(waiting, inode.text);
        return json_object_del(waiting, inode.text);
    }
    const json_t *peer = peer_of(slot, section);
    AUTO_CLOSE int far = -1;
    TRY(peer ? connect_pair(ret_fd, &far)
             : fail(OUTCOME_DAMAGED, "the snapshot has half a connection"));
    TRY(set_up(snapshot, *ret_fd, slot, peer));
    TRY(set_up(snapshot, far, peer, slot));
    json_put(waiting, number_text(json_number(peer, "inode")).text, json_integer(far));
    far = -1;
    return 0;
}

void links_close(json_t **waiting) {
    const char *inode;
    const json_t *fd;
    json_object_foreach(*waiting, inode, fd)(void) close((int)json_integer_value(fd));
    json_decref(*waiting);
}
