#include "tools/snapctl/serve/relay.h"

#include <errno.h>
#include <linux/sockios.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include "tools/snapctl/base/output.h"

/* A client that says nothing may be a probe, which the program greets or rebukes. One that stays
 * for longer than this is a listener. */
#define PROBE_NS NS_PER_S

static char buffer[64 * KIB];

static void watch_side(struct side *side, const struct side *other) {
    watch_for(&side->watch,
              (side->held || side->has_ended ? 0 : EPOLLIN) | (other->held ? EPOLLOUT : 0));
}

static void watch_sides(struct relay *relay) {
    watch_side(&relay->client, &relay->program);
    watch_side(&relay->program, &relay->client);
}

void relay_start(struct relay *relay, int fd) {
    relay->program.watch.fd = fd;
    relay->started_ns = relay->moved_ns = monotonic_ns();
    watch_sides(relay);
}

/* Holds what does not fit. Returns false if the other side takes no more. */
static bool deliver(struct side *from, const struct side *to, const char *bytes, size_t size) {
    ssize_t sent = send(to->watch.fd, bytes, size, MSG_NOSIGNAL);
    bool is_taking = sent >= 0 || errno == EAGAIN;
    size_t left = is_taking ? size - (size_t)MAX(sent, 0) : 0;
    char *held = left ? memcpy(must(malloc(left)), bytes + size - left, left) : NULL;
    free(from->held);
    from->held = held;
    from->held_size = left;
    return is_taking;
}

/* Returns false if the connection has broken. */
static bool pass(struct relay *relay, struct side *from, struct side *to, struct traffic *traffic) {
    bool from_client = from == &relay->client;
    ssize_t size =
        from->held ? (ssize_t)from->held_size : recv(from->watch.fd, buffer, sizeof buffer, 0);
    if (size < 0)
        return errno == EAGAIN;
    if (size == 0 && relay->has_lost_bytes)
        return false;
    if (size == 0) {
        from->has_ended = true;
        (void)shutdown(to->watch.fd, SHUT_WR);
        return true;
    }
    if (!from->held) {
        http_framing_hear(&relay->http_framing, from_client, buffer, (size_t)size);
        *(from_client ? &traffic->received_bytes : &traffic->sent_bytes) += (size_t)size;
    }
    relay->moved_ns = monotonic_ns();
    relay->has_client_spoken |= from_client;
    if (relay->has_client_spoken || relay->moved_ns - relay->started_ns > PROBE_NS)
        traffic->moved_ns = relay->moved_ns;
    if (deliver(from, to, from->held ? from->held : buffer, (size_t)size))
        return true;
    /* A program that will not read the rest of a request may have said why. */
    from->has_ended = relay->has_lost_bytes = true;
    return from_client && !to->has_ended;
}

enum relay_course relay_move(struct relay *relay, const struct watch *ready,
                             struct traffic *traffic) {
    struct side *side = ready == &relay->client.watch ? &relay->client : &relay->program;
    struct side *other = side == &relay->client ? &relay->program : &relay->client;
    if ((other->held && !pass(relay, other, side, traffic)) ||
        (!side->held && !side->has_ended && !pass(relay, side, other, traffic)))
        return RELAY_BROKE;
    watch_sides(relay);
    return side->has_ended && other->has_ended ? RELAY_ENDED : RELAY_GOES_ON;
}

static bool has_more(const struct side *side) {
    int size = 0;
    return side->held || (ioctl(side->watch.fd, SIOCINQ, &size) == 0 && size);
}

bool relay_is_owed(const struct relay *relay) {
    return !relay->program.has_ended &&
           (!http_framing_is_at_rest(&relay->http_framing) || relay->program.held);
}

bool relay_is_busy(const struct relay *relay) {
    return !relay->program.has_ended && (!http_framing_is_at_rest(&relay->http_framing) ||
                                         has_more(&relay->client) || has_more(&relay->program));
}

bool relay_is_at_rest(const struct relay *relay) {
    return http_framing_is_at_rest(&relay->http_framing) && !relay->client.has_ended &&
           !relay->program.has_ended && !relay->client.held && !has_more(&relay->program);
}

void relay_close(struct relay *relay, bool cut) {
    (cut ? watch_reset : watch_close)(&relay->client.watch);
    (cut ? watch_reset : watch_close)(&relay->program.watch);
    free(TAKE(relay->client.held));
    free(TAKE(relay->program.held));
}
