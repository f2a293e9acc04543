/* A fork of serve for a piece of work that may block, or that loads the driver. It dies with serve,
 * and has none of its sockets. */
#pragma once

#include "common/protocol/protocol.h"
#include "tools/snapctl/serve/event_loop.h"

struct child {
    struct watch channel; /* has an event for its reply, and one for its end */
    int handle;           /* a pidfd */
};

/* How a reply starts if the work can fail. */
struct child_outcome {
    int result;
    char text[FAILURE_TEXT_MAX];
};

struct child child_new(void (*ready)(void *owner, struct watch *channel), void *owner,
                       struct timer *timer);

/* The one descriptor, beside the standard streams, that all children keep. */
void children_keep(int fd);

/* The caller must have no other thread. */
int child_start(struct child *child, void (*work)(void *context), void *context);

static inline bool child_runs(const struct child *child) {
    return child->channel.fd >= 0;
}

/* In the child. */
void child_reply(const void *reply, size_t size, const struct fd_list *fd_list);
struct child_outcome child_outcome(int result);
void child_reply_outcome(int result); /* and nothing else */

/* Returns false if it has ended without a reply. */
bool child_read(struct child *child, void *ret_reply, size_t size, struct fd_list *ret_fd_list);

/* The same for a reply that starts with a struct child_outcome, which it returns. */
int child_read_outcome(struct child *child, void *ret_reply, size_t size,
                       struct fd_list *ret_fd_list);

/* Signals it, if it runs, and hears no more of it. */
void child_end(struct child *child, int signal);

/* A process that has ended takes no signal by its pidfd, whoever has its pid by then. */
void handle_signal(int handle, int signal);
