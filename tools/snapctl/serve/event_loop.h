/* The one event loop of a snapctl that serves. */
#pragma once

#include <sys/epoll.h>
#include <sys/queue.h>

#include "common/base/util.h"

#define NEVER UINT64_MAX

static inline uint64_t time_until(uint64_t time_ns) {
    return time_ns - MIN(monotonic_ns(), time_ns);
}

/* A part of the program that takes a turn after each of its events, and at a time of its choice.
 * One that sleeps until its next event costs the loop nothing. */
struct timer {
    void (*ring)(void *owner); /* which may free its owner, once it has stopped the timer */
    void *owner;
    uint64_t due_ns;
    bool is_set;
    LIST_ENTRY(timer) link;
};

struct watch {
    int fd;          /* or -1 */
    uint32_t events; /* with none, not even a hang-up is reported */
    void (*ready)(void *owner, struct watch *watch);
    void *owner;
    struct timer *timer; /* which rings after `ready`; or NULL */
};

/* From now on SIGTERM, SIGINT, SIGCHLD and perhaps SIGHUP come to the watch, and SIGPIPE is
 * blocked. */
int loop_open(struct watch *signals, bool takes_hangup);

/* The next of them, or 0. */
int loop_take_signal(const struct watch *signals);

/* Handles at most one event, so that a handler may free any watch, and then the timers. */
void loop_turn(uint64_t deadline_ns);

/* It stays set after it has rung, but is then due NEVER. */
void timer_set(struct timer *timer, uint64_t due_ns);
void timer_stop(struct timer *timer);

/* Makes all that are set due now. */
void timers_hasten(void);

void watch_for(struct watch *watch, uint32_t events);
void watch_close(struct watch *watch);

/* Closes a connection so that its peer sees an error, and not an end. */
void watch_reset(struct watch *watch);
