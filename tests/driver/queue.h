/* Asynchronous work: each stream has a queue, which a thread of its own empties. */
#pragma once

#include "tests/driver/context.h"

/* A moment in one queue, or in all of a context's. The zero mark has always been reached. */
struct mark {
    const struct context *context;
    uint64_t queue_id; /* 0 for all of them */
    uint64_t serial;
};

/* Runs without the lock. A failure sticks to the context. */
typedef CUresult work_function(const void *payload, struct context *context);

struct work {
    work_function *run;            /* NULL for work that only keeps its place in the order */
    void (*finish)(void *payload); /* if set, runs with the lock, even if the work is dropped */
    struct mark after;
    uint64_t serial;
    struct work *prev, *next;
    size_t payload_size;
    uint64_t payload[];
};

/* Work in the legacy queue and in a blocking one waits for what the other had before it. */
enum queue_role {
    QUEUE_LEGACY,
    QUEUE_BLOCKING,
    QUEUE_NON_BLOCKING
};

/* Copies the payload, which holds no pointer that needs freeing. */
struct work *work_new(work_function *run, const void *payload, size_t size);
struct work *work_copy(const struct work *work);

/* Work that only waits for the mark, and work that only has a `finish`. */
struct work *work_after(struct mark mark);
struct work *work_finishing(void (*finish)(void *payload), const void *payload, size_t size);

struct queue *queue_new(struct context *context, enum queue_role role);

/* The queue frees itself once its work is done. */
void queue_close(struct queue *queue);

/* Takes the work. Waits for it if asked, and otherwise only while the queue is full. */
void queue_add(struct queue *queue, struct work *work, bool wait);

/* The same in two steps, for several works that must go in together. */
void queue_append(struct queue *queue, struct work *work);
void queue_wait_for_room(const struct queue *queue);

bool queue_is_idle(const struct queue *queue);

/* Waits until no queue has work. Returns false if the deadline, on CLOCK_MONOTONIC, comes first. */
bool queues_drain(const struct timespec *deadline);

/* Marks that are reached when the work added so far is done. */
struct mark mark_of_queue(const struct queue *queue);
struct mark mark_of_context(const struct context *context);

bool mark_is_reached(struct mark mark);
void mark_wait(struct mark mark);
