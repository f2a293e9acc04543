/* The one event loop of a snapctl that serves. */
#pragma once

#include <sys/epoll.h>

#include "common/base/util.h"

#define NEVER UINT64_MAX

struct watch {
    int fd;          /* or -1 */
    uint32_t events; /* with none, not even a hang-up is reported */
    void (*ready)(void *owner, struct watch *watch);
    void *owner;
};

/* From now on SIGTERM, SIGINT and SIGCHLD come to the watch, and SIGPIPE is blocked. */
int loop_open(struct watch *signals);

/* The next of them, or 0. */
int loop_take_signal(const struct watch *signals);

/* Handles at most one event, so that a handler may free any watch. */
void loop_turn(uint64_t deadline_ns);

void watch_for(struct watch *watch, uint32_t events);
void watch_close(struct watch *watch);

/* Closes a connection so that its peer sees an error, and not an end. */
void watch_reset(struct watch *watch);
