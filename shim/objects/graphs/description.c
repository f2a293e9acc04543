#include "shim/objects/graphs/description.h"

#include "common/base/util.h"
#include "shim/core/blockers.h"
#include "shim/objects/code/function.h"
#include "shim/objects/code/global_aliases.h"
#include "shim/objects/graphs/graph.h"
#include "shim/objects/memory/allocation.h"

const CUkernelNodeAttrID node_attribute_ids[NODE_ATTRIBUTES] = {
    CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW,
    CU_LAUNCH_ATTRIBUTE_COOPERATIVE,
    CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
    CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE,
    CU_LAUNCH_ATTRIBUTE_PRIORITY,
    CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN_MAP,
    CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN,
    CU_LAUNCH_ATTRIBUTE_PREFERRED_CLUSTER_DIMENSION,
    CU_LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
    CU_LAUNCH_ATTRIBUTE_NVLINK_UTIL_CENTRIC_SCHEDULING,
    17, /* PORTABLE_CLUSTER_SIZE_MODE, which an older cuda.h lacks */
    18, /* SHARED_MEMORY_MODE, likewise */
};

void action_free(struct action *action) {
    if (action)
        description_free(action->child);
    free(action);
}

void description_free(struct description *description) {
    for (size_t i = 0; description && i < description->count; i++) {
        action_free(description->nodes[i].action);
        action_free(description->nodes[i].change);
        free(description->nodes[i].links);
    }
    while (description && description->attributes) {
        struct node_attributes *first = description->attributes;
        description->attributes = first->next;
        free(first);
    }
    free(description);
}

static int action_with(const CUgraphNodeParams *params, const void *bytes, size_t size,
                       struct action **ret_action) {
    *ret_action = calloc(1, sizeof **ret_action + size);
    if (!*ret_action)
        return fail_memory();
    (*ret_action)->params = *params;
    (*ret_action)->size = size;
    if (bytes)
        memcpy((*ret_action)->bytes, bytes, size);
    return 0;
}

static int with_buffer(const CUgraphNodeParams *params, struct action **ret_action) {
    const void *buffer = NULL;
    const size_t *size = NULL;
    for (void **extra = params->kernel.extra; *extra != CU_LAUNCH_PARAM_END; extra += 2) {
        if (*extra == CU_LAUNCH_PARAM_BUFFER_POINTER)
            buffer = extra[1];
        else if (*extra == CU_LAUNCH_PARAM_BUFFER_SIZE)
            size = extra[1];
        else
            return fail(OUTCOME_REFUSED, "a kernel that has undocumented launch options");
    }
    TRY(action_with(params, buffer, buffer && size ? *size : 0, ret_action));
    (*ret_action)->in_one_buffer = true;
    return 0;
}

static int with_arguments(const CUgraphNodeParams *params, struct object *function,
                          struct action **ret_action) {
    const struct parameter_sizes *layout = function_parameter_sizes(function);
    if (!layout || (layout->count && !params->kernel.kernelParams))
        return fail(OUTCOME_REFUSED, "a kernel whose arguments cannot be read");
    size_t size = 0;
    for (size_t i = 0; i < layout->count; i++)
        size = argument_end(size, layout->sizes[i]);
    TRY(action_with(params, NULL, size, ret_action));
    for (size_t i = 0, at = 0; i < layout->count; at = argument_end(at, layout->sizes[i++]))
        memcpy((*ret_action)->bytes + at, params->kernel.kernelParams[i], layout->sizes[i]);
    return 0;
}

static int kernel_action(const CUgraphNodeParams *params, CUcontext context,
                         struct action **ret_action) {
    const CUDA_KERNEL_NODE_PARAMS_v3 *given = &params->kernel;
    struct object *function = object_find(given->func ? (void *)given->func : given->kern);
    if (!object_origin(function))
        return fail(OUTCOME_REFUSED, "a kernel whose module is not in the log");
    TRY(given->extra ? with_buffer(params, ret_action)
                     : with_arguments(params, function, ret_action));

    CUDA_KERNEL_NODE_PARAMS_v3 *kept = &(*ret_action)->params.kernel;
    bool needs_context = function->record.type == RECORD_KERNEL;
    kept->kernelParams = kept->extra = NULL;
    kept->func = needs_context ? NULL : object_handle(function);
    kept->kern = needs_context ? object_handle(function) : NULL;
    kept->ctx = !needs_context ? NULL : given->ctx ? given->ctx : context;
    (*ret_action)->serial = function->serial;
    return 0;
}

static int event_action(const CUgraphNodeParams *params, struct action **ret_action) {
    const struct object *event = object_find_typed(params->eventRecord.event, RECORD_EVENT);
    if (!event)
        return fail(OUTCOME_REFUSED, "an event that is not in the log");
    if (event->extra) /* a resume by any engine may replace it */
        blocker_note(BLOCKER_SHARED, "an IPC event in a graph");
    TRY(action_with(params, NULL, 0, ret_action));
    (*ret_action)->serial = event->serial;
    return 0;
}

static const char *name_of_unsupported(CUgraphNodeType type) {
    switch (type) {
    case CU_GRAPH_NODE_TYPE_MEM_ALLOC:
    case CU_GRAPH_NODE_TYPE_MEM_FREE:
        return "an allocation node";
    case CU_GRAPH_NODE_TYPE_CONDITIONAL:
        return "a conditional node";
    case CU_GRAPH_NODE_TYPE_EXT_SEMAS_SIGNAL:
    case CU_GRAPH_NODE_TYPE_EXT_SEMAS_WAIT:
        return "an external semaphore";
#if CUDA_VERSION >= 13050
    case CU_GRAPH_NODE_TYPE_MEMCPY_BATCH:
    case CU_GRAPH_NODE_TYPE_FABRIC_CPY_BATCH:
        return "a batch of copies";
#endif
    default:
        return "a kind of node that is newer than this gpusnap";
    }
}

int action_new(const CUgraphNodeParams *params, CUcontext context, struct action **ret_action) {
    switch (params->type) {
    case CU_GRAPH_NODE_TYPE_KERNEL:
        return kernel_action(params, context, ret_action);
    case CU_GRAPH_NODE_TYPE_WAIT_EVENT:
    case CU_GRAPH_NODE_TYPE_EVENT_RECORD:
        return event_action(params, ret_action);
    case CU_GRAPH_NODE_TYPE_BATCH_MEM_OP:
        return action_with(params, params->memOp.paramArray,
                           params->memOp.count * sizeof *params->memOp.paramArray, ret_action);
    case CU_GRAPH_NODE_TYPE_GRAPH:
        TRY(action_with(&(CUgraphNodeParams){.type = params->type}, NULL, 0, ret_action));
        return graph_read(params->graph.graph, context, &(*ret_action)->child);
    case CU_GRAPH_NODE_TYPE_MEMCPY:
    case CU_GRAPH_NODE_TYPE_MEMSET:
    case CU_GRAPH_NODE_TYPE_HOST:
    case CU_GRAPH_NODE_TYPE_EMPTY:
        return action_with(params, NULL, 0, ret_action);
    default:
        return fail(OUTCOME_REFUSED, "%s", name_of_unsupported(params->type));
    }
}

/* A copy or a memset does not say which context it is for. That of its memory can do it. */
static CUcontext context_at(CUdeviceptr address, CUcontext otherwise) {
    struct allocation_view view;
    return allocation_find(address, &view) && view.context ? view.context : otherwise;
}

static int read_copy(CUgraphNode node, CUcontext context, CUDA_MEMCPY_NODE_PARAMS *params) {
    CUDA_MEMCPY3D *copy = &params->copyParams;
    TRY(DRIVER_CALL(cuGraphMemcpyNodeGetParams, node, copy));
    CUcontext to = context_at(copy->dstDevice, NULL), from = context_at(copy->srcDevice, NULL);
    params->copyCtx = to == context || from == context ? context : to ? to : from ? from : context;
    copy->srcDevice = to_program_address(copy->srcDevice);
    copy->dstDevice = to_program_address(copy->dstDevice);
    return 0;
}

static int read_host_function(CUgraphNode node, CUDA_HOST_NODE_PARAMS_v2 *params) {
#if CUDA_VERSION >= 13050
    CUgraphNodeParams whole = {0};
    if (driver.cuGraphNodeGetParams && driver.cuGraphNodeGetParams(node, &whole) == CUDA_SUCCESS)
        params->syncMode = whole.host.syncMode;
#endif
    return DRIVER_CALL(cuGraphHostNodeGetParams, node, (void *)params);
}

/* Fills in the parameters as the program would give them. The first version of each struct is the
 * start of the later ones. */
static int read_params(CUgraphNode node, CUcontext context, CUgraphNodeParams *params) {
    TRY(DRIVER_CALL(cuGraphNodeGetType, node, &params->type));
    switch (params->type) {
    case CU_GRAPH_NODE_TYPE_KERNEL:
        TRY(DRIVER_CALL(cuGraphKernelNodeGetParams_v2, node, (void *)&params->kernel));
        params->kernel.func =
            function_to_program(params->kernel.func, params->kernel.kern, params->kernel.ctx);
        params->kernel.kern = to_program(params->kernel.kern);
        params->kernel.ctx = to_program(params->kernel.ctx);
        return 0;
    case CU_GRAPH_NODE_TYPE_MEMCPY:
        return read_copy(node, context, &params->memcpy);
    case CU_GRAPH_NODE_TYPE_MEMSET:
        TRY(DRIVER_CALL(cuGraphMemsetNodeGetParams, node, (void *)&params->memset));
        params->memset.ctx = context_at(params->memset.dst, context);
        params->memset.dst = to_program_address(params->memset.dst);
        return 0;
    case CU_GRAPH_NODE_TYPE_HOST:
        return read_host_function(node, &params->host);
    case CU_GRAPH_NODE_TYPE_GRAPH:
        TRY(DRIVER_CALL(cuGraphChildGraphNodeGetGraph, node, &params->graph.graph));
        params->graph.graph = to_program(params->graph.graph);
        return 0;
    case CU_GRAPH_NODE_TYPE_WAIT_EVENT:
        TRY(DRIVER_CALL(cuGraphEventWaitNodeGetEvent, node, &params->eventWait.event));
        params->eventWait.event = to_program(params->eventWait.event);
        return 0;
    case CU_GRAPH_NODE_TYPE_EVENT_RECORD:
        TRY(DRIVER_CALL(cuGraphEventRecordNodeGetEvent, node, &params->eventRecord.event));
        params->eventRecord.event = to_program(params->eventRecord.event);
        return 0;
    case CU_GRAPH_NODE_TYPE_BATCH_MEM_OP:
        TRY(DRIVER_CALL(cuGraphBatchMemOpNodeGetParams, node, (void *)&params->memOp));
        params->memOp.ctx = to_program(params->memOp.ctx);
        return 0;
    default:
        return 0;
    }
}

static int read_attributes(struct description *description, struct node *node) {
    CUkernelNodeAttrValue value = {0};
    if (!driver.cuGraphKernelNodeGetAttribute(
            node->rebuilt, CU_LAUNCH_ATTRIBUTE_DEVICE_UPDATABLE_KERNEL_NODE, &value) &&
        value.deviceUpdatableKernelNode.deviceUpdatable)
        return fail(OUTCOME_REFUSED, "a node that the device may update");

    struct node_attributes found = {.next = description->attributes};
    for (size_t i = 0; i < NODE_ATTRIBUTES; i++) {
        value = (CUkernelNodeAttrValue){0};
        if (driver.cuGraphKernelNodeGetAttribute(node->rebuilt, node_attribute_ids[i], &value))
            continue;
        found.known |= 1U << i;
        memcpy(found.values[i], &value, sizeof found.values[i]);
    }
    const struct node_attributes *last = description->attributes;
    if (!last || last->known != found.known ||
        memcmp(last->values, found.values, sizeof found.values) != 0) {
        struct node_attributes *kept = malloc(sizeof *kept);
        if (!kept)
            return fail_memory();
        *kept = found;
        description->attributes = kept;
    }
    node->attributes = description->attributes;
    return 0;
}

struct place {
    CUgraphNode real;
    size_t index;
};

static int compare_places(const void *a, const void *b) {
    uintptr_t first = (uintptr_t)((const struct place *)a)->real;
    uintptr_t second = (uintptr_t)((const struct place *)b)->real;
    return (first > second) - (first < second);
}

/* Node by node, because cuGraphExecUpdate pairs nodes by the order of their dependencies. */
static int read_links(struct node *node, const struct place *places, size_t place_count) {
    size_t count = 0;
    TRY(DRIVER_CALL(cuGraphNodeGetDependencies_v2, node->rebuilt, NULL, NULL, &count));
    if (count == 0)
        return 0;
    AUTO_FREE CUgraphNode *from = calloc(count, sizeof *from);
    AUTO_FREE CUgraphEdgeData *data = calloc(count, sizeof *data);
    node->links = calloc(count, sizeof *node->links);
    if (!from || !data || !node->links)
        return fail_memory();
    TRY(DRIVER_CALL(cuGraphNodeGetDependencies_v2, node->rebuilt, from, data, &count));
    for (size_t i = 0; i < count; i++) {
        const struct place *place = bsearch(&(struct place){.real = from[i]}, places, place_count,
                                            sizeof *places, compare_places);
        if (!place)
            return fail(OUTCOME_REFUSED, "a node that the driver does not list");
        node->links[node->link_count++] = (struct node_link){place->index, data[i]};
    }
    return 0;
}

static int read_nodes(struct description *description, CUcontext context) {
    size_t count = description->count;
    AUTO_FREE CUgraphNode *nodes = calloc(count, sizeof *nodes);
    AUTO_FREE struct place *places = calloc(count, sizeof *places);
    if (!nodes || !places)
        return fail_memory();
    TRY(DRIVER_CALL(cuGraphGetNodes, description->rebuilt, nodes, &count));
    for (size_t i = 0; i < count; i++)
        places[i] = (struct place){nodes[i], i};
    qsort(places, count, sizeof *places, compare_places);

    for (size_t i = 0; i < count; i++) {
        struct node *node = &description->nodes[i];
        CUgraphNodeParams params;
        memset(&params, 0, sizeof params);
        node->rebuilt = nodes[i];
        node->handle = to_program(nodes[i]);
        TRY(read_params(node->rebuilt, context, &params));
        TRY(action_new(&params, context, &node->action));
        to_program_addresses(node->action->bytes, node->action->size);
        if (params.type == CU_GRAPH_NODE_TYPE_KERNEL)
            TRY(read_attributes(description, node));
        TRY(read_links(node, places, count));
    }
    return 0;
}

int description_read(CUgraph real, CUcontext context, struct description **ret_description) {
    size_t count = 0;
    TRY(DRIVER_CALL(cuGraphGetNodes, real, NULL, &count));
    struct description *description =
        calloc(1, sizeof *description + count * sizeof *description->nodes);
    if (!description)
        return fail_memory();
    *description =
        (struct description){.handle = to_program(real), .rebuilt = real, .count = count};
    int result = count ? read_nodes(description, context) : 0;
    if (result < 0)
        description_free(TAKE(description));
    *ret_description = description;
    return result;
}

/* Programs update nodes in order, so the search starts where the last one ended. */
struct node *description_find(struct description *description, CUgraphNode handle) {
    for (size_t step = 0; step < description->count; step++) {
        size_t index = (description->last_found + step) % description->count;
        struct node *node = &description->nodes[index];
        if (node->handle != handle)
            node = node->action->child ? description_find(node->action->child, handle) : NULL;
        if (node) {
            description->last_found = index;
            return node;
        }
    }
    return NULL;
}

int description_visit(struct description *description,
                      int (*visit)(struct node *node, void *context), void *context) {
    for (size_t i = 0; description && i < description->count; i++) {
        TRY(visit(&description->nodes[i], context));
        TRY(description_visit(description->nodes[i].action->child, visit, context));
    }
    return 0;
}
