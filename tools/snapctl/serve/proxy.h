/* Accepts a model's clients, queues them, and joins each to one of its backends. A client that is
 * between two requests can go on with another backend. Knows nothing of dumps. */
#pragma once

#include "tools/snapctl/serve/address.h"
#include "tools/snapctl/serve/relay.h"

#define LISTENERS_MAX 8

enum place {
    PLACE_WAITING, /* for a backend */
    PLACE_PASSING,
    PLACE_PARKED, /* it has outlived a backend, and needs no other until it speaks */
    PLACE_COUNT,
};

TAILQ_HEAD(clients, client); /* oldest first */

/* One running program. */
struct backend {
    TAILQ_ENTRY(backend) link;
    struct proxy *proxy;
    struct addresses to;
    bool is_open; /* to new requests. Its owner sets this */

    struct clients clients;
    size_t load;        /* how many of them it owes something */
    uint64_t moved_ns;  /* as in struct traffic */
    uint64_t joined_ns; /* when it last took a connection */
    bool has_replied;

    /* If its owner sets this, its first request is its only one until the reply begins, or for a
     * second. So a program that dies of any request takes only one with it. */
    bool is_untried;
    uint64_t alone_until_ns; /* or 0 */

    /* The connection that is being made for the first in the queue. */
    struct watch dial;
    size_t dialled; /* which of `to` */
    uint64_t redial_ns, dial_pause_ns;
    uint64_t refused_since_ns; /* or 0 */
    int refusal;               /* an errno */
};

struct proxy {
    struct timer *timer; /* of all its watches */
    size_t queue_max;
    size_t concurrency; /* the load at which a backend is passed over for a later one */
    struct watch listeners[LISTENERS_MAX];
    size_t listener_count;
    uint64_t deaf_until_ns;

    TAILQ_HEAD(, backend) backends; /* oldest first */
    struct backend departed;        /* has the clients that still read what an ended one said */
    struct clients waiting;
    size_t counts[PLACE_COUNT];

    struct traffic traffic;
    uint64_t accepted_count, joined_count, rejected_count, dropped_count;
};

/* All proxies together take as many clients as the limit on descriptors allows, less their
 * listeners and those that are kept here. A negative count gives some back. */
void proxies_keep_descriptors(int count);

/* Refuses if that leaves too few, or would with so many more listeners. */
int proxies_check_descriptors(size_t more);

void proxy_open(struct proxy *proxy, struct timer *timer);

/* Takes over a listening socket. */
void proxy_listen(struct proxy *proxy, int fd);
void proxy_stop_listening(struct proxy *proxy);

/* Call it in each turn. Returns when it next needs one. */
uint64_t proxy_advance(struct proxy *proxy);

/* While no backend runs: closes the clients that have left without a word. Returns whether the next
 * is known to be no probe. */
bool proxy_wants_program(struct proxy *proxy);

/* Resets the clients that wait. */
void proxy_drop_queue(struct proxy *proxy);

/* Stops listening, and closes the clients that are at rest. Returns how many others there are. */
size_t proxy_drain(struct proxy *proxy);

void proxy_close(struct proxy *proxy);

/* It starts out closed. */
void backend_add(struct backend *backend, struct proxy *proxy);

/* Whether a client that was active after this moment is owed something. */
bool backend_is_busy(const struct backend *backend, uint64_t since_ns);

/* Before its program is ended or suspended: parks the clients that can do without it, and closes
 * the others. */
void backend_park(struct backend *backend);

/* After its program has ended. */
void backend_remove(struct backend *backend);
