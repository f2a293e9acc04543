#include "tests/driver/queue.h"

#define QUEUE_DEPTH 1024

struct queue {
    struct context *context;
    enum queue_role role;
    uint64_t id;
    struct work *works; /* the first stays here while it runs */
    size_t depth;
    bool is_running, has_thread, is_closed;
    pthread_cond_t wake;
    struct queue *prev, *next; /* among the busy ones */
};

static struct queue *busy_queues;
static pthread_cond_t progress = PTHREAD_COND_INITIALIZER;

struct work *work_new(work_function *run, const void *payload, size_t size) {
    struct work *work = allocate(sizeof *work + size);
    work->run = run;
    work->payload_size = size;
    if (size)
        memcpy(work->payload, payload, size);
    return work;
}

struct work *work_copy(const struct work *work) {
    return duplicate(work, sizeof *work + work->payload_size);
}

struct work *work_after(struct mark mark) {
    struct work *work = work_new(NULL, NULL, 0);
    work->after = mark;
    return work;
}

struct work *work_finishing(void (*finish)(void *payload), const void *payload, size_t size) {
    struct work *work = work_new(NULL, payload, size);
    work->finish = finish;
    return work;
}

struct mark mark_of_queue(const struct queue *queue) {
    return (struct mark){queue->context, queue->id, new_id()};
}

struct mark mark_of_context(const struct context *context) {
    return (struct mark){context, 0, new_id()};
}

bool mark_is_reached(struct mark mark) {
    const struct queue *queue;
    DL_FOREACH(busy_queues, queue) {
        if (queue->context == mark.context && (!mark.queue_id || queue->id == mark.queue_id) &&
            queue->works->serial <= mark.serial)
            return false;
    }
    return true;
}

void mark_wait(struct mark mark) {
    while (!mark_is_reached(mark))
        pthread_cond_wait(&progress, &driver_lock);
}

bool queues_drain(const struct timespec *deadline) {
    while (busy_queues)
        if (pthread_cond_clockwait(&progress, &driver_lock, CLOCK_MONOTONIC, deadline))
            return false;
    return true;
}

static bool is_held_back(const struct queue *queue, uint64_t serial) {
    const struct queue *other;
    DL_FOREACH(busy_queues, other) {
        if (other->context == queue->context && other->works->serial < serial &&
            other->role != queue->role && MAX(other->role, queue->role) == QUEUE_BLOCKING)
            return true;
    }
    return false;
}

static bool can_run_first(const struct queue *queue) {
    return !queue->is_running && mark_is_reached(queue->works->after) &&
           !is_held_back(queue, queue->works->serial);
}

bool queue_is_idle(const struct queue *queue) {
    return !queue->works && (queue->role != QUEUE_LEGACY || !is_held_back(queue, UINT64_MAX));
}

static void run_first(struct queue *queue) {
    struct work *work = queue->works;
    struct context *context = queue->context;
    if (work->run && !context->error) {
        queue->is_running = true;
        pthread_mutex_unlock(&driver_lock);
        CUresult result = work->run(work->payload, context);
        pthread_mutex_lock(&driver_lock);
        queue->is_running = false;
        if (!context->error)
            context->error = result;
    }
    if (work->finish)
        work->finish(work->payload);
    DL_DELETE(queue->works, work);
    free(work);
    if (--queue->depth == 0)
        DL_DELETE(busy_queues, queue);
    pthread_cond_broadcast(&progress);
}

static void free_if_unused(struct queue *queue) {
    if (queue->is_closed && !queue->works && !queue->has_thread) {
        pthread_cond_destroy(&queue->wake);
        free(queue);
    }
}

static void *serve(void *argument) {
    struct queue *queue = argument;
    LOCK_SCOPE(&driver_lock);
    while (queue->works || !queue->is_closed) {
        if (queue->works && can_run_first(queue))
            run_first(queue);
        else
            pthread_cond_wait(queue->works ? &progress : &queue->wake, &driver_lock);
    }
    queue->has_thread = false;
    free_if_unused(queue);
    return NULL;
}

static void wake_thread(struct queue *queue) {
    if (!queue->has_thread) {
        pthread_t thread;
        if (thread_start(&thread, serve, queue) < 0)
            abort();
        pthread_detach(thread);
        queue->has_thread = true;
    }
    pthread_cond_signal(&queue->wake);
}

struct queue *queue_new(struct context *context, enum queue_role role) {
    struct queue *queue = allocate(sizeof *queue);
    *queue = (struct queue){.context = context, .role = role, .id = new_id()};
    pthread_cond_init(&queue->wake, NULL);
    return queue;
}

void queue_close(struct queue *queue) {
    queue->is_closed = true;
    pthread_cond_signal(&queue->wake);
    free_if_unused(queue);
}

static void put_last(struct queue *queue, struct work *work) {
    work->serial = new_id();
    DL_APPEND(queue->works, work);
    if (queue->depth++ == 0)
        DL_APPEND(busy_queues, queue);
}

void queue_append(struct queue *queue, struct work *work) {
    put_last(queue, work);
    wake_thread(queue);
}

void queue_wait_for_room(const struct queue *queue) {
    if (queue->depth > QUEUE_DEPTH)
        mark_wait((struct mark){queue->context, queue->id, queue->works->serial});
}

void queue_add(struct queue *queue, struct work *work, bool wait) {
    put_last(queue, work);

    /* A caller that would only sleep does the work itself, which saves two thread switches. */
    if (wait && queue->works == work && can_run_first(queue)) {
        run_first(queue);
        free_if_unused(queue);
        return;
    }
    wake_thread(queue);
    if (wait)
        mark_wait((struct mark){queue->context, queue->id, work->serial});
    else
        queue_wait_for_room(queue);
}
