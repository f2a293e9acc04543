/* One served name: its clients, and its copies. A model with neither takes no turns. */
#pragma once

#include "tools/snapctl/serve/rollout.h"

#define FOR_EACH_REPLICA(it, model)                                                                \
    for (struct replica *it = TAILQ_FIRST(&(model)->replicas); it; it = TAILQ_NEXT(it, link))

/* Of a model that has a command. */
enum dump_state {
    DUMP_SOUND,
    DUMP_UNCHECKED,
    DUMP_STALE, /* or missing */
    DUMP_FAILED,
};

struct model_counts {
    uint64_t restores, resumes, failures, crashes, idle_stops, idle_suspends, evictions;
    uint64_t rollouts, failed_rollouts;
    uint64_t wakes[WAKE_BUCKETS], wake_ns;
};

struct model {
    TAILQ_ENTRY(model) link;
    struct model_options options;
    struct replica_owner owner;
    struct timer timer;
    struct timer *service_timer; /* rings when it needs a dump, and when it has stopped */
    struct proxy proxy;
    TAILQ_HEAD(, replica) replicas; /* oldest first */

    enum dump_state dump_state;
    struct version remote;
    struct version current; /* what new requests go to */
    struct rollout rollout;
    unsigned edition;
    uint64_t seen_changes;     /* of the store */
    char id[SNAPSHOT_ID_SIZE]; /* of the dump that serves, or would */
    struct version measured;
    uint64_t host_bytes;

    uint64_t wanted_ns;      /* since when clients have waited for a copy, or 0 */
    uint64_t joined_before;  /* the proxy's count then */
    uint64_t short_since_ns; /* when a shortage first kept that copy from coming, or 0 */
    uint64_t failed_ns;      /* of the last wake, if that failed; otherwise 0 */
    struct backoff wakes, growth;
    uint64_t crowded_ns, weighed_ns; /* how long it has lately had more load than copies */
    bool was_crowded;
    uint64_t stop_by_ns; /* 0 until it is told to stop */
    char error[FAILURE_TEXT_MAX];
    struct model_counts counts;
};

struct model *model_new(const struct site *site, struct timer *service_timer);

/* Takes a reference to the settings. It looks for its dump again. */
void model_configure(struct model *model, const struct model_options *options,
                     const struct version *remote);

/* For a model with a command: how the check of its dump, or the making of one, has ended. */
void model_note_dump(struct model *model, enum dump_state state);

/* Stops listening, and gives its work that long. Another call can only shorten that. */
void model_stop(struct model *model, uint64_t grace_ns);
bool model_has_stopped(const struct model *model);

void model_free(struct model *model);

/* The rest is for scaling.c and rollout.c too. */

void back_off(struct backoff *backoff);
void model_ask_for_dump(struct model *model, enum dump_state state);

/* Resets the waiting clients. A shortage may pass, so for that they wait on, within --timeout. */
void model_note_failure(struct model *model, int result);
void model_note_failure_to_come(struct model *model, const struct replica_order *order, int result);

__attribute__((format(printf, 2, 3))) void model_warn(const struct model *model, const char *format,
                                                      ...);

/* Prints a line of the log, unless the output is JSON. */
__attribute__((format(printf, 2, 3))) void model_say(const struct model *model, const char *format,
                                                     ...);
