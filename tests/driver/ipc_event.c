#include "tests/driver/ipc_event.h"

#include <sys/mman.h>

#include "tests/driver/ticket.h"

#define POLL_NS 100000
#define SLOT_COUNT 256

/* Recordings in different streams end in any order, so each has a slot. */
struct page {
    _Atomic uint64_t latest;
    _Atomic uint64_t done[SLOT_COUNT];
};

struct ipc_event {
    struct page *page;
    struct ticket ticket;
    bool is_exported;
    unsigned holds; /* by the event, and by work that names it */
};

struct recording {
    struct ipc_event *event;
    uint64_t number;
};

static CUresult ipc_event_new(int fd, struct ipc_event event, struct ipc_event **ret_event) {
    event.page = mmap(NULL, PAGE_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    REQUIRE(event.page != MAP_FAILED, MAP_FAILED);
    madvise(event.page, PAGE_BYTES, MADV_DONTFORK);
    event.holds = 1;
    ipc_object_count++;
    *ret_event = duplicate(&event, sizeof event);
    return CUDA_SUCCESS;
}

CUresult ipc_event_export(struct context *context, struct mark pending,
                          struct ipc_event **ret_event) {
    struct ipc_event event = {.is_exported = true};
    CHECK(ticket_issue(TICKET_EVENT, &event.ticket));
    CUresult result = ipc_event_new((int)event.ticket.fd, event, ret_event);
    if (result != CUDA_SUCCESS) {
        ticket_revoke(&event.ticket);
    } else if (!mark_is_reached(pending)) {
        struct queue *aside = queue_new(context, QUEUE_NON_BLOCKING);
        queue_append(aside, work_after(pending));
        queue_append(aside, ipc_event_record(*ret_event));
        queue_close(aside);
    }
    return result;
}

CUresult ipc_event_open(CUipcEventHandle handle, struct ipc_event **ret_event) {
    struct ipc_event event = {0};
    AUTO_CLOSE int fd = -1;
    CHECK(ticket_open(handle.reserved, TICKET_EVENT, &event.ticket, &fd));
    return ipc_event_new(fd, event, ret_event);
}

static void release(struct ipc_event *event) {
    if (--event->holds)
        return;
    munmap(event->page, PAGE_BYTES);
    free(event);
}

void ipc_event_close(struct ipc_event *event) {
    if (event->is_exported)
        ticket_revoke(&event->ticket);
    ipc_object_count--;
    release(event);
}

CUresult ipc_event_handle(const struct ipc_event *event, CUipcEventHandle *ret_handle) {
    REQUIRE(event->is_exported, INVALID_VALUE);
    ticket_to_handle(&event->ticket, ret_handle->reserved);
    return CUDA_SUCCESS;
}

static bool is_done(const struct page *page, uint64_t number) {
    return page->done[number % SLOT_COUNT] >= number;
}

bool ipc_event_is_done(const struct ipc_event *event) {
    return is_done(event->page, event->page->latest);
}

/* Even if a reset drops the work, so that no other process waits for ever. */
static void finish_recording(void *payload) {
    const struct recording *recording = payload;
    _Atomic uint64_t *slot = &recording->event->page->done[recording->number % SLOT_COUNT];
    uint64_t old = *slot;
    while (old < recording->number && !atomic_compare_exchange_weak(slot, &old, recording->number))
        continue;
    release(recording->event);
}

struct work *ipc_event_record(struct ipc_event *event) {
    struct recording recording = {event, ++event->page->latest};
    event->holds++;
    return work_finishing(finish_recording, &recording, sizeof recording);
}

static CUresult run_wait(const void *payload, struct context *context) {
    const struct recording *recording = payload;
    while (!is_done(recording->event->page, recording->number) && !context->error)
        sleep_ns(POLL_NS);
    return CUDA_SUCCESS;
}

static void finish_wait(void *payload) {
    release(((struct recording *)payload)->event);
}

struct work *ipc_event_wait(struct ipc_event *event) {
    struct recording recording = {event, event->page->latest};
    event->holds++;
    struct work *work = work_finishing(finish_wait, &recording, sizeof recording);
    work->run = run_wait;
    return work;
}

void ipc_event_synchronise(struct ipc_event *event, struct context *context) {
    AUTO_FREE struct work *work = ipc_event_wait(event);
    pthread_mutex_unlock(&driver_lock);
    run_wait(work->payload, context);
    pthread_mutex_lock(&driver_lock);
    finish_wait(work->payload);
}
