/* Accepts clients, and queues them until the program takes them. Knows nothing of copies. */
#pragma once

#include <sys/queue.h>

#include "tools/snapctl/serve/address.h"
#include "tools/snapctl/serve/relay.h"

#define LISTENERS_MAX 8

enum place {
    PLACE_WAITING, /* for the program */
    PLACE_PASSING,
    PLACE_PARKED, /* it has outlived a copy, and needs no other until it speaks */
    PLACE_COUNT,
};

struct proxy {
    struct addresses to;
    size_t queue_max, client_max;
    struct watch listeners[LISTENERS_MAX];
    size_t listener_count;
    uint64_t deaf_until_ns;

    TAILQ_HEAD(, client) clients[PLACE_COUNT]; /* oldest first */
    size_t counts[PLACE_COUNT];

    /* The connection that is being made for the first in the queue. */
    struct watch dial;
    size_t dialled; /* which of `to` */
    uint64_t redial_ns, dial_pause_ns;
    uint64_t refused_since_ns; /* or 0 */
    int refusal;               /* an errno */

    struct traffic traffic;
    uint64_t joined_ns; /* when the program last took a connection */
    uint64_t accepted_count, joined_count, rejected_count, dropped_count;
};

/* Takes as many clients as the limit on descriptors allows, less `spare_fds`. */
int proxy_open(struct proxy *proxy, const struct addresses *to, size_t queue_max, size_t spare_fds);

/* Takes over a listening socket. */
void proxy_listen(struct proxy *proxy, int fd);

/* Call it before each turn of the loop. Returns when it next needs one. */
uint64_t proxy_advance(struct proxy *proxy, bool program_runs);

/* While no program runs: closes the clients that have left without a word. Returns whether the next
 * is known to be no probe. */
bool proxy_wants_program(struct proxy *proxy);

/* Whether a client that was active after this moment is owed something. */
bool proxy_is_busy(const struct proxy *proxy, uint64_t since_ns);

/* Before the program is ended: parks the clients that can do without it, and closes the others. */
void proxy_park(struct proxy *proxy);

/* Resets the clients that wait. */
void proxy_drop_queue(struct proxy *proxy);

/* Stops listening, and closes the clients that are at rest. Returns how many others there are. */
size_t proxy_drain(struct proxy *proxy);

void proxy_close(struct proxy *proxy);
