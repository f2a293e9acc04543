/* One copy of a model, from its restore to its end. scaling.h says when it comes, and
 * replica_leaving.h when it leaves.
 *
 * The program need be in no pool: serve holds a slot in its place, since only serve knows of its
 * requests. */
#pragma once

#include "tools/snapctl/serve/gpu_use.h"
#include "tools/snapctl/serve/proxy.h"
#include "tools/snapctl/serve/replica_work.h"

/* A reply may take this many times --timeout without a byte. There has to be a bound, since what
 * looks like a request may be half of one, or need no answer. */
#define REPLY_TIMEOUTS 20

#define FAR_NS (NEVER / 4) /* for ever, and can still be added to a time */

/* In the order in which they stand for their model. */
enum replica_phase {
    REPLICA_RUNNING,
    REPLICA_RESTORING,
    REPLICA_RESUMING,
    REPLICA_SUSPENDING,
    REPLICA_RECOVERING, /* from a suspend that has failed, and may have left it suspended */
    REPLICA_SUSPENDED,
    REPLICA_ENDING,
    REPLICA_TIDYING, /* it has no process any more */
    REPLICA_GONE,    /* and is to be freed */
};

/* What it tells its model. The failures have a failure_text(). */
enum replica_event {
    REPLICA_RESTORED,
    REPLICA_RESUMED,
    REPLICA_FAILED_TO_COME,
    REPLICA_TAKES_NO_CONNECTION,
    REPLICA_CRASHED,
    REPLICA_EVICTED,
    REPLICA_FELL_ASLEEP,
    REPLICA_ENDED_IDLE,
};

struct replica;

struct replica_owner {
    const struct site *site;
    const struct model_options *options;
    struct proxy *proxy;
    void (*hear)(void *context, struct replica *replica, enum replica_event event, int result);
    void *context;
};

struct replica {
    TAILQ_ENTRY(replica) link;     /* for its model */
    TAILQ_ENTRY(replica) all_link; /* among those of all models */
    const struct replica_owner *owner;
    struct replica_order order;
    enum replica_phase phase;
    bool is_retiring; /* it takes no more requests, and is ended once it has no work */
    bool is_stopping; /* with its model, so a short pause counts as the end of that work */
    bool is_spare;    /* another copy serves its model too */

    char id[SNAPSHOT_ID_SIZE];
    pid_t pid;
    struct child restorer, mover;
    struct watch init_socket, init_handle;
    struct backend backend;
    struct gpu_use gpu_use;
    uint64_t host_bytes, device_bytes;

    bool has_slept, cannot_sleep, is_evicted;
    bool was_busy;     /* as its pool knows it */
    bool has_own_work; /* for which it is being resumed */
    uint64_t move_began_ns, leaving_ns;
    uint64_t due_ns;                       /* when it has had its turn on the GPU */
    uint64_t held_since_ns, held_until_ns; /* new requests wait, so that it can leave */
    uint64_t published_ns;                 /* the last use that its pool knows of */
    uint64_t queued_ns;                    /* since when clients have waited for it, or 0 */
};

extern TAILQ_HEAD(replicas, replica) all_replicas;

uint64_t reply_patience_ns(const struct model_options *options);

/* Set the order's version and its two flags, and its room's but for the deadline. */
int replica_start(const struct replica_owner *owner, struct replica_order order,
                  uint64_t host_bytes, struct replica **ret_replica);
int replica_resume(struct replica *replica, bool is_extra);

/* For a running one that owes no reply. */
void replica_suspend(struct replica *replica, bool is_evicted);

/* These tell its pool of its state, and its model of an event. */
void replica_publish(const struct replica *replica, enum member_state state);
void replica_publish_presence(struct replica *replica, bool is_busy);
void replica_tell(struct replica *replica, enum replica_event event, int result);

/* Gives up the rest of its turn on the GPU, for a copy that is to replace it. */
void replica_end_turn(struct replica *replica);

/* Call it in each turn of its model. Returns when it next needs one. */
uint64_t replica_advance(struct replica *replica);

/* Kills it, or its restore. */
void replica_end(struct replica *replica);

void replica_free(struct replica *replica);
