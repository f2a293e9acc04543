/* What a graph's node does: its parameters, checked and in storage of its own. */
#pragma once

#include "tests/driver/queue.h"

#define NODE_TYPE(name) CU_GRAPH_NODE_TYPE_##name

struct operation {
    CUgraphNodeParams params; /* their pointers lead into `storage` */
    void *storage;
    size_t storage_size;
    struct work *work;        /* each launch queues a copy; NULL if there is none */
    struct reference needs;   /* a function or an event */
    CUdevice places[2];       /* where it writes and reads: a device, or CU_DEVICE_CPU */
    struct pool_block *block; /* which it allocates or frees, and holds */
    struct graph *child;
};

/* Fills in a zeroed operation, which holds nothing after a failure. A child graph is left to the
 * caller, as is copying or freeing one. */
CUresult operation_init(struct operation *operation, const CUgraphNodeParams *params);
struct operation operation_copy(const struct operation *original);
void operation_free(struct operation *operation);

/* Each area's part of operation_init, which has copied the parameters. */
CUresult kernel_prepare(struct operation *operation);
CUresult host_function_prepare(struct operation *operation);
CUresult copy_prepare(struct operation *operation);
CUresult memset_prepare(struct operation *operation);
CUresult batch_prepare(struct operation *operation);
CUresult allocation_prepare(struct operation *operation);
CUresult free_prepare(struct operation *operation);

/* Points a copied kernel operation's parameters at its own storage. */
void kernel_relocate(struct operation *copy, const struct operation *original);
