#include "shim/objects/graphs/graph.h"

#include <utlist.h>

#include "common/base/util.h"
#include "hooks.h"
#include "shim/core/blockers.h"
#include "shim/objects/call_observers.h"
#include "shim/objects/graphs/clone_map.h"

struct graph_state {
    struct object *graph;
    struct graph_state *prev, *next;
    struct user_objects user_objects;
    struct references references;
    struct clone_map *clone_map;     /* if it is a clone */
    struct description *description; /* from graph_try_rebuild() until the replay */
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct graph_state *states;
static atomic_bool has_user_objects;
static atomic_bool has_lost_track; /* of which graphs have had the nodes of which */

static struct graph_state *state_of(CUgraph handle) {
    const struct object *graph = object_find_typed(handle, RECORD_GRAPH);
    return graph ? graph->extra : NULL;
}

struct object *graph_created(CUgraph real) {
    struct graph_state *state = calloc(1, sizeof *state);
    struct object *graph = state ? object_claim(RECORD_GRAPH, real, NULL) : NULL;
    if (graph) {
        LOCK_SCOPE(&lock);
        graph->extra = state;
        state->graph = graph;
        DL_APPEND(states, state);
    } else {
        free(state);
        blocker_note(BLOCKER_NO_MEMORY, "graph");
    }
    return graph;
}

static void forget_graph(struct object *graph) {
    struct graph_state *state = graph->extra;
    if (!state)
        return;
    pthread_mutex_lock(&lock);
    DL_DELETE(states, state);
    pthread_mutex_unlock(&lock);
    user_objects_clear(&state->user_objects);
    references_clear(&state->references);
    description_free(state->description);
    free(state->clone_map);
}

/* A child graph's are counted with its parent's, which cannot be found from it. */
struct user_objects *graph_user_objects(CUgraph handle) {
    struct graph_state *state = state_of(handle);
    if (!state && has_user_objects)
        blocker_note(BLOCKER_UNLOGGED_CALL, "user objects, and a child graph used by itself");
    return state ? &state->user_objects : NULL;
}

/* The graph, or the one that it is a part of. */
static struct object *root_of(CUgraph handle) {
    struct object *graph = object_find(handle);
    while (graph && graph->record.type == RECORD_FOREIGN)
        graph = graph->owner;
    return graph && graph->record.type == RECORD_GRAPH && graph->extra ? graph : NULL;
}

struct references *graph_references(CUgraph handle) {
    const struct object *root = root_of(handle);
    return root ? &((struct graph_state *)root->extra)->references : NULL;
}

int graph_read(CUgraph handle, CUcontext context, struct description **ret_description) {
    const struct object *root = root_of(handle);
    if (root && root->problem)
        return fail(OUTCOME_REFUSED, "nodes from %s", root->problem);
    return description_read(to_driver(handle), context, ret_description);
}

static void inherit_references(CUgraph target, CUgraph from) {
    struct object *to = root_of(target);
    const struct object *source = root_of(from);
    if (to && source)
        references_add_all(graph_references(target), graph_references(from));
    else
        has_lost_track = true;
    if (source && source->problem && to)
        to->problem = source->problem;
    else if (source && source->problem)
        blocker_note(BLOCKER_UNLOGGED_CALL, source->problem);
}

static void inherit(CUgraph target, CUgraph from) {
    inherit_references(target, from);
    const struct user_objects *inherited = graph_user_objects(from);
    struct user_objects *user_objects =
        inherited && inherited->count ? graph_user_objects(target) : NULL;
    if (user_objects && user_objects != inherited)
        user_objects_add_all(user_objects, inherited);
}

void note_cuGraphCreate(CUgraph *phGraph) {
    *phGraph = handle_or(graph_created(*phGraph), *phGraph);
}

void note_cuGraphClone(CUgraph *phGraphClone, CUgraph originalGraph) {
    struct object *clone = graph_created(*phGraphClone);
    *phGraphClone = handle_or(clone, *phGraphClone);
    struct graph_state *state = clone ? clone->extra : NULL;
    if (state && !(state->clone_map = clone_map_of_clone(clone->real, to_driver(originalGraph))))
        blocker_note(BLOCKER_NO_MEMORY, "cuGraphClone");
    inherit(*phGraphClone, originalGraph);
}

void note_cuGraphAddChildGraphNode(CUgraph hGraph, CUgraph childGraph) {
    inherit(hGraph, childGraph);
}

void note_cuGraphAddNode(CUgraph hGraph, CUgraphNodeParams *nodeParams) {
    references_add_params(hGraph, nodeParams);
    if (nodeParams->type == CU_GRAPH_NODE_TYPE_MEM_ALLOC)
        blocker_note(BLOCKER_GRAPH_MEMORY, "an allocation node");
    if (nodeParams->type != CU_GRAPH_NODE_TYPE_GRAPH)
        return;
    inherit(hGraph, nodeParams->graph.graph);
    struct object *child = object_find_typed(nodeParams->graph.graph, RECORD_GRAPH);
    if (child && nodeParams->graph.ownership == CU_GRAPH_CHILD_GRAPH_OWNERSHIP_MOVE) {
        forget_graph(child);
        object_demote(child, object_find(hGraph));
    }
}

void note_cuGraphNodeSetParams(CUgraphNodeParams *nodeParams) {
    references_add_params(NULL, nodeParams);
    if (nodeParams->type == CU_GRAPH_NODE_TYPE_GRAPH)
        has_lost_track = true;
    const struct user_objects *user_objects = nodeParams->type == CU_GRAPH_NODE_TYPE_GRAPH
                                                  ? graph_user_objects(nodeParams->graph.graph)
                                                  : NULL;
    if (user_objects && user_objects->count)
        blocker_note(BLOCKER_UNLOGGED_CALL, "user objects, in a child graph that was replaced");
}

void note_cuGraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned int count) {
    has_user_objects = true;
    struct user_objects *user_objects = graph_user_objects(graph);
    if (user_objects)
        user_objects_add(user_objects, object, count);
}

void note_cuGraphReleaseUserObject(CUgraph graph, CUuserObject object, unsigned int count) {
    struct user_objects *user_objects = graph_user_objects(graph);
    if (user_objects)
        user_objects_subtract(user_objects, object, count);
}

/* A node that got an object in passing has no owner yet, and would outlast its graph. */
static void claim_unowned_nodes(struct object *graph) {
    size_t count = 0;
    if (graph->problem || driver.cuGraphGetNodes(graph->real, NULL, &count) || count == 0)
        return;
    AUTO_FREE CUgraphNode *nodes = calloc(count, sizeof *nodes);
    if (!nodes || driver.cuGraphGetNodes(graph->real, nodes, &count))
        return;
    for (size_t i = 0; i < count; i++) {
        const struct object *known = object_of_real(nodes[i]);
        if (known && !known->owner)
            object_claim(RECORD_FOREIGN, nodes[i], graph);
    }
}

CUresult hook_cuGraphDestroy(CUgraph hGraph) {
    struct object *graph = object_find_typed(hGraph, RECORD_GRAPH);
    if (graph)
        claim_unowned_nodes(graph);
    return OBJECT_DESTROY(graph, driver.cuGraphDestroy(to_driver(hGraph)));
}

CUresult hook_cuGraphNodeFindInClone(CUgraphNode *phNode, CUgraphNode hOriginalNode,
                                     CUgraph hClonedGraph) {
    const struct graph_state *state = objects_translated ? state_of(hClonedGraph) : NULL;
    CUgraphNode known = state && state->clone_map && phNode
                            ? clone_map_find(state->clone_map, hOriginalNode)
                            : NULL;
    CUresult status = known ? CUDA_SUCCESS
                            : driver.cuGraphNodeFindInClone(phNode, to_driver(hOriginalNode),
                                                            to_driver(hClonedGraph));
    if (status == CUDA_SUCCESS && phNode)
        *phNode = known ? known : to_program(*phNode);
    return status;
}

void graphs_note_ended(struct object *object) {
    if (!object->in_graphs)
        return;
    LOCK_SCOPE(&lock);
    for (const struct graph_state *state = states; state; state = state->next)
        if (!state->graph->problem &&
            (has_lost_track || references_include(&state->references, object)))
            state->graph->problem = "a graph that may have a kernel or an event that is gone";
}

void graphs_outlive_context(void) {
    LOCK_SCOPE(&lock);
    for (const struct graph_state *state = states; state; state = state->next)
        state->graph->problem = "a graph from before a context was reset or destroyed";
}

/* Ends the objects of nodes that have gone unseen, whose `number` claim_nodes() has left 0. */
static void prune(struct object *owner) {
    for (struct object *part = owner->children, *next; part; part = next) {
        next = part->in_owner.next;
        if (part->number)
            prune(part);
        else
            object_remove(part);
    }
    owner->number = 0;
}

static int claim_nodes(const struct description *description, struct object *owner) {
    owner->number = 1;
    for (const struct node *node = description->nodes;
         node < description->nodes + description->count; node++) {
        const struct description *child = node->action->child;
        struct object *part = object_claim(RECORD_FOREIGN, node->rebuilt, owner);
        struct object *embedded =
            part && child ? object_claim(RECORD_FOREIGN, child->rebuilt, part) : NULL;
        if (!part || (child && !embedded))
            return fail_memory();
        part->number = 1;
        if (child)
            TRY(claim_nodes(child, embedded));
    }
    return 0;
}

int graph_try_rebuild(struct object *graph, CUcontext context) {
    struct graph_state *state = graph->extra;
    description_free(TAKE(state->description));
    TRY(description_read(graph->real, context, &state->description));
    TRY(claim_nodes(state->description, graph));
    prune(graph);
    TRY(rebuild_graph(state->description));
    rebuild_destroy(state->description);
    return 0;
}

int graph_tear_down(struct object *graph) {
    TRY(DRIVER_CALL(cuGraphDestroy, graph->real));
    object_tear_down(graph);
    return 0;
}

static int replay_node(struct node *node, void *context) {
    (void)context;
    const struct description *child = node->action->child;
    TRY(object_set_real(object_find(node->handle), node->rebuilt));
    return child ? object_set_real(object_find(child->handle), child->rebuilt) : 0;
}

static int replay_graph(struct object *graph) {
    struct graph_state *state = graph->extra;
    if (!state)
        return fail(OUTCOME_REFUSED, "only its own process has its nodes");
    TRY(rebuild_graph(state->description));
    TRY(object_set_real(graph, state->description->rebuilt));
    TRY(description_visit(state->description, replay_node, NULL));
    return user_objects_attach(&state->user_objects, graph->real);
}

const struct kind graph_kind = {.has_handle = true, .replay = replay_graph, .forget = forget_graph};
