/* A description is what a graph holds, read back from the driver: enough to rebuild it in a fresh
 * context. Its handles and addresses are the program's. */
#pragma once

#include "shim/objects/object.h"

#define NODE_ATTRIBUTES 12

extern const CUkernelNodeAttrID node_attribute_ids[NODE_ATTRIBUTES];

/* Neighbours mostly have the same, and share them. */
struct node_attributes {
    struct node_attributes *next;
    unsigned known; /* a bit for each that this driver has */
    unsigned char values[NODE_ATTRIBUTES][sizeof(CUaccessPolicyWindow)];
};

/* What a node does. */
struct action {
    CUgraphNodeParams params; /* with no pointer to arguments, operations or a child */
    uint64_t serial;          /* of its function or event, whose handle may be given out again */
    struct description *child;
    bool in_one_buffer; /* a kernel's arguments came as `extra` */
    size_t size;
    _Alignas(16) unsigned char bytes[]; /* a kernel's arguments, or a batch's operations */
};

struct node_link {
    size_t from;
    CUgraphEdgeData data;
};

struct node {
    CUgraphNode handle;
    CUgraphNode rebuilt; /* in the graph that was last read or built */
    struct action *action;
    const struct node_attributes *attributes;
    struct node_link *links;
    size_t link_count;

    /* In an instantiated graph. */
    CUgraphNode instantiated; /* the rebuilt node that a replay instantiated */
    struct action *change;
    bool disabled;
};

struct description {
    CUgraph handle, rebuilt;
    struct node_attributes *attributes;
    size_t count, last_found;
    struct node nodes[];
};

/* Fails with a phrase that names what cannot be described. `context` is for nodes that name
 * none. */
int description_read(CUgraph real, CUcontext context, struct description **ret_description);
void description_free(struct description *description);

/* From parameters as the program gives them. */
int action_new(const CUgraphNodeParams *params, CUcontext context, struct action **ret_action);
void action_free(struct action *action);

/* Looks in child graphs too. NULL if there is no such node. */
struct node *description_find(struct description *description, CUgraphNode handle);

/* Calls `visit` on each node, and after it on those of its child graph, until one fails. */
int description_visit(struct description *description,
                      int (*visit)(struct node *node, void *context), void *context);

/* Where the argument after this one starts, in an action's bytes. */
static inline size_t argument_end(size_t offset, size_t size) {
    return (offset + size + 15) / 16 * 16;
}
