#pragma once

#include "tests/driver/frontier.h"

struct stream {
    struct object object;
    struct queue *queue;
    enum queue_role role;
    uint64_t thread; /* of a per-thread default stream */
    CUstreamAttrValue attributes[CU_STREAM_ATTRIBUTE_MEM_SYNC_DOMAIN + 1];
    struct capture *capture;
    struct frontier frontier;
    struct stream *next; /* among its context's default streams */
    struct stream *next_capturing;
};

/* Finds a stream of a usable context. The default streams are the current context's. */
CUresult stream_find(CUstream handle, struct stream **ret_stream);

#define FIND_STREAM(variable, handle)                                                              \
    struct stream *variable;                                                                       \
    CHECK(stream_find(handle, &(variable)))

/* Both take the work. The first queues it; the second waits until it is done. */
CUresult stream_submit(struct stream *stream, struct work *work);
CUresult stream_run(struct stream *stream, struct work *work);

/* Queues what the parameters describe, or captures it as a node. */
CUresult stream_submit_operation(struct stream *stream, CUgraphNodeParams params);
