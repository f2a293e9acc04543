#include "shim/objects/graphs/references.h"

#include "common/base/util.h"
#include "shim/core/blockers.h"
#include "shim/objects/call_observers.h"
#include "shim/objects/context/stream_capture.h"
#include "shim/objects/graphs/graph.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static bool has(const struct references *references, uint64_t serial) {
    for (size_t i = references->count; i-- > 0;)
        if (references->serials[i] == serial)
            return true;
    return false;
}

static void add(struct references *references, uint64_t serial) {
    if (array_reserve(&references->serials, &references->capacity, references->count + 1,
                      sizeof serial) == 0)
        references->serials[references->count++] = serial;
    else
        blocker_note(BLOCKER_NO_MEMORY, "a graph's node");
}

/* A function or a kernel counts as its module or library. */
static struct object *whole_of(struct object *used) {
    return object_origin(used) ? object_origin(used) : used;
}

void references_add(struct references *references, struct object *used) {
    struct object *object = whole_of(used);
    if (!object)
        return;
    LOCK_SCOPE(&lock);
    if (references && !(object->in_graphs && has(references, object->serial)))
        add(references, object->serial);
    object->in_graphs |= references ? IN_SOME_GRAPHS : IN_ANY_GRAPH;
}

void references_add_all(struct references *references, const struct references *more) {
    LOCK_SCOPE(&lock);
    size_t old_count = references->count;
    for (size_t i = 0; references != more && i < more->count; i++)
        if (!has(&(struct references){references->serials, old_count, 0}, more->serials[i]))
            add(references, more->serials[i]);
}

bool references_include(const struct references *references, const struct object *object) {
    LOCK_SCOPE(&lock);
    return object->in_graphs & IN_ANY_GRAPH || has(references, object->serial);
}

/* The function, kernel or event that a node names, if any. */
static struct object *used_by(const CUgraphNodeParams *params) {
    if (params->type == CU_GRAPH_NODE_TYPE_KERNEL)
        return object_find(params->kernel.func ? (void *)params->kernel.func : params->kernel.kern);
    bool has_event = params->type == CU_GRAPH_NODE_TYPE_EVENT_RECORD ||
                     params->type == CU_GRAPH_NODE_TYPE_WAIT_EVENT;
    return has_event ? object_find(params->eventRecord.event) : NULL;
}

void references_add_deferred(const struct action *action) {
    struct object *used = action->serial ? used_by(&action->params) : NULL;
    if (used)
        whole_of(used)->in_graphs |= IN_DEFERRED_GRAPH;
}

bool references_are_deferred(struct object *used) {
    return whole_of(used)->in_graphs & IN_DEFERRED_GRAPH;
}

void references_clear(struct references *references) {
    free(references->serials);
}

void references_add_params(CUgraph graph, const CUgraphNodeParams *params) {
    references_add(graph_references(graph), used_by(params));
}

void note_cuGraphAddKernelNode(CUgraph hGraph, const CUDA_KERNEL_NODE_PARAMS_v1 *nodeParams) {
    references_add(graph_references(hGraph), object_find(nodeParams->func));
}

void note_cuGraphAddKernelNode_v2(CUgraph hGraph, const CUDA_KERNEL_NODE_PARAMS *nodeParams) {
    references_add(graph_references(hGraph),
                   object_find(nodeParams->func ? (void *)nodeParams->func : nodeParams->kern));
}

void note_cuGraphAddEventRecordNode(CUgraph hGraph, CUevent event) {
    references_add(graph_references(hGraph), object_find(event));
}

void note_cuGraphAddEventWaitNode(CUgraph hGraph, CUevent event) {
    note_cuGraphAddEventRecordNode(hGraph, event);
}

/* The next four do not say which graph the node is in. */

void note_cuGraphKernelNodeSetParams(const CUDA_KERNEL_NODE_PARAMS_v1 *nodeParams) {
    note_cuGraphAddKernelNode(NULL, nodeParams);
}

void note_cuGraphKernelNodeSetParams_v2(const CUDA_KERNEL_NODE_PARAMS *nodeParams) {
    note_cuGraphAddKernelNode_v2(NULL, nodeParams);
}

void note_cuGraphEventRecordNodeSetEvent(CUevent event) {
    note_cuGraphAddEventRecordNode(NULL, event);
}

void note_cuGraphEventWaitNodeSetEvent(CUevent event) {
    note_cuGraphAddEventRecordNode(NULL, event);
}

void note_cuEventRecordWithFlags(CUevent hEvent, unsigned int flags) {
    if (flags & CU_EVENT_RECORD_EXTERNAL)
        captures_use(object_find(hEvent));
}

void note_cuStreamWaitEvent(CUevent hEvent, unsigned int Flags) {
    if (Flags & CU_EVENT_WAIT_EXTERNAL)
        captures_use(object_find(hEvent));
}
