/* Stream capture, and the calls that break it. Each forbid function invalidates the captures that
 * its call would break, and returns the call's status. */
#pragma once

#include "tests/driver/stream.h"

/* For calls that the thread's capture mode may rule out, such as cuMemAlloc. */
CUresult capture_forbid_unsafe_call(void);

/* For calls that wait for a whole context. */
CUresult capture_forbid_in(const struct context *context);

/* For running work in a stream, or waiting for it, rather than capturing it. */
CUresult capture_forbid_use_of(const struct stream *stream);

/* For waiting on the host for an event, which was recorded in this capture, or in none for 0. */
CUresult capture_forbid_event(uint64_t capture_id);

/* 0 if the stream is not capturing. */
uint64_t capture_id_of(const struct stream *stream);

/* Adds a node after the stream's frontier. `ret_node` may be NULL. */
CUresult capture_add(struct stream *stream, CUgraphNodeParams params, struct graph_node **ret_node);

/* How a capture into the nodes that a graph has already gives each its new parameters. */
struct recapture {
    CUresult (*replace)(struct recapture *recapture, const CUgraphNodeParams *params,
                        struct graph_node **ret_node);
    struct graph_node *next;
    void *callback, *data;
};

struct graph;
CUresult capture_begin_again(CUstream handle, CUstreamCaptureMode mode, struct graph *graph,
                             struct recapture recapture);

/* For a wait on an event that was recorded at `frontier` in this capture, or in none for 0. */
CUresult capture_join(struct stream *stream, uint64_t capture_id, const struct frontier *frontier);

/* Ends the capture, and leaves its graph alone. */
void capture_free(struct capture *capture);

/* For a stream that is being destroyed. */
void capture_abandon(struct stream *stream);
