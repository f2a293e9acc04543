#include "shim/objects/graphs/rebuild.h"

#include "common/base/util.h"
#include "shim/objects/code/function.h"
#include "shim/objects/translate_arguments.h"

/* An action's parameters as the driver takes them, until the end of the block. */
struct call {
    CUgraphNodeParams params;
    struct scratch scratch;
    void *extra[5];
    void **arguments;
    struct description *child;
};

#define AUTO_CALL(name)                                                                            \
    CLEANUP(call_end) struct call name;                                                            \
    call_start(&(name))

static void call_start(struct call *call) {
    scratch_start(&call->scratch);
    call->arguments = NULL;
    call->child = NULL;
}

static void call_end(struct call *call) {
    scratch_end(&call->scratch);
    free(call->arguments);
    if (call->child)
        (void)driver.cuGraphDestroy(call->child->rebuilt); /* the node has a copy */
}

static struct object *still_live(const void *handle, const struct action *action) {
    struct object *object = object_find(handle);
    return object && object->serial == action->serial ? object : NULL;
}

static int point_at_arguments(struct call *call, struct action *action) {
    CUDA_KERNEL_NODE_PARAMS_v3 *kernel = &call->params.kernel;
    struct object *function =
        still_live(kernel->func ? (void *)kernel->func : kernel->kern, action);
    if (!function)
        return fail(OUTCOME_REFUSED, "a kernel whose module has been unloaded");
    if (action->in_one_buffer) {
        void *extra[] = {CU_LAUNCH_PARAM_BUFFER_POINTER, action->bytes, CU_LAUNCH_PARAM_BUFFER_SIZE,
                         &action->size, CU_LAUNCH_PARAM_END};
        kernel->extra = memcpy(call->extra, extra, sizeof extra);
        return 0;
    }
    const struct parameter_sizes *layout = function_parameter_sizes(function);
    kernel->kernelParams = call->arguments = calloc(layout->count + 1, sizeof(void *));
    if (!call->arguments)
        return fail_memory();
    for (size_t i = 0, at = 0; i < layout->count; at = argument_end(at, layout->sizes[i++]))
        call->arguments[i] = action->bytes + at;
    return 0;
}

static int call_prepare(struct call *call, struct action *action) {
    CUgraphNodeParams *params = &call->params;
    *params = action->params;
    const CUcontext *context = node_context(params);
    if (context && *context && !object_find_typed(*context, RECORD_CONTEXT))
        return fail(OUTCOME_REFUSED, "a node whose context has been destroyed");
    if (params->type == CU_GRAPH_NODE_TYPE_KERNEL)
        TRY(point_at_arguments(call, action));
    else if (params->type == CU_GRAPH_NODE_TYPE_BATCH_MEM_OP)
        params->memOp.paramArray = (void *)action->bytes;
    else if (action->serial && !still_live(params->eventRecord.event, action))
        return fail(OUTCOME_REFUSED, "an event that has been destroyed");
    to_driver_CUgraphNodeParams(&call->scratch, params);
    if (action->child) {
        TRY(rebuild_graph(action->child));
        call->child = action->child;
        params->graph.graph = action->child->rebuilt;
    }
    return call->scratch.exhausted ? fail_memory() : 0;
}

/* A fresh node's own value is not always one that may be set. */
static int set_attributes(const struct node *node) {
    for (size_t i = 0; node->attributes && i < NODE_ATTRIBUTES; i++) {
        const unsigned char *wanted = node->attributes->values[i];
        CUkernelNodeAttrValue value = {0};
        if (!(node->attributes->known >> i & 1))
            continue;
        TRY(DRIVER_CALL(cuGraphKernelNodeGetAttribute, node->rebuilt, node_attribute_ids[i],
                        &value));
        if (memcmp(&value, wanted, sizeof *node->attributes->values) == 0)
            continue;
        memcpy(&value, wanted, sizeof *node->attributes->values);
        if (DRIVER_CALL(cuGraphKernelNodeSetAttribute, node->rebuilt, node_attribute_ids[i],
                        &value))
            return fail(OUTCOME_REFUSED, "launch attribute %d, which cannot be set again (%s)",
                        node_attribute_ids[i], failure_text());
    }
    return 0;
}

/* Points a child's description at the copy that its node has made of the rebuilt graph. */
static int follow_clone(struct description *child, CUgraphNode holder) {
    size_t count = child->count;
    AUTO_FREE CUgraphNode *nodes = calloc(count + 1, sizeof *nodes);
    TRY(nodes ? DRIVER_CALL(cuGraphChildGraphNodeGetGraph, holder, &child->rebuilt)
              : fail_memory());
    if (count)
        TRY(DRIVER_CALL(cuGraphGetNodes, child->rebuilt, nodes, &count));
    for (size_t i = 0; i < count; i++) {
        struct node *node = &child->nodes[i];
        CUgraphNodeType type = 0;
        node->rebuilt = nodes[i];
        TRY(DRIVER_CALL(cuGraphNodeGetType, node->rebuilt, &type));
        if (type != node->action->params.type)
            return fail(OUTCOME_REFUSED,
                        "a child graph whose nodes the driver puts in another order");
        if (node->action->child)
            TRY(follow_clone(node->action->child, node->rebuilt));
    }
    return 0;
}

/* The driver has been seen to give all the edges of one call the data of the first. */
static bool links_come_with_it(const struct description *description, const struct node *node) {
    for (const struct node_link *link = node->links; link < node->links + node->link_count; link++)
        if (&description->nodes[link->from] > node ||
            memcmp(&link->data, &node->links->data, sizeof link->data) != 0)
            return false;
    return true;
}

static int add_node(struct description *description, struct node *node) {
    size_t count = links_come_with_it(description, node) ? node->link_count : 0;
    AUTO_FREE CUgraphNode *from = calloc(count + 1, sizeof *from);
    AUTO_FREE CUgraphEdgeData *data = calloc(count + 1, sizeof *data);
    if (!from || !data)
        return fail_memory();
    for (size_t i = 0; i < count; i++) {
        from[i] = description->nodes[node->links[i].from].rebuilt;
        data[i] = node->links[i].data;
    }
    AUTO_CALL(call);
    TRY(call_prepare(&call, node->action));
    int result = DRIVER_CALL(cuGraphAddNode_v2, &node->rebuilt, description->rebuilt,
                             count ? from : NULL, count ? data : NULL, count, &call.params);
    if (result < 0)
        return fail(
            -result,
            "a node that the driver no longer accepts, as when its memory has been freed or "
            "its kernel's shared memory lowered (type %d, %s)",
            call.params.type, failure_text());
    return set_attributes(node);
}

static int add_nodes(struct description *description) {
    for (struct node *node = description->nodes; node < description->nodes + description->count;
         node++) {
        TRY(add_node(description, node));
        if (node->action->child)
            TRY(follow_clone(node->action->child, node->rebuilt));
    }
    for (struct node *node = description->nodes; node < description->nodes + description->count;
         node++) {
        size_t count = links_come_with_it(description, node) ? 0 : node->link_count;
        for (const struct node_link *link = node->links; link < node->links + count; link++)
            TRY(DRIVER_CALL(cuGraphAddDependencies_v2, description->rebuilt,
                            &description->nodes[link->from].rebuilt, &node->rebuilt, &link->data,
                            1));
    }
    return 0;
}

int rebuild_graph(struct description *description) {
    TRY(DRIVER_CALL(cuGraphCreate, &description->rebuilt, 0));
    int result = add_nodes(description);
    if (result < 0)
        rebuild_destroy(description);
    return result;
}

void rebuild_destroy(struct description *description) {
    (void)driver.cuGraphDestroy(TAKE(description->rebuilt));
}

int rebuild_apply_change(CUgraphExec exec, const struct node *node) {
    if (node->change) {
        AUTO_CALL(call);
        TRY(call_prepare(&call, node->change));
        TRY(DRIVER_CALL(cuGraphExecNodeSetParams, exec, node->rebuilt, &call.params));
    }
    return node->disabled ? DRIVER_CALL(cuGraphNodeSetEnabled, exec, node->rebuilt, 0) : 0;
}
