#include "shim/objects/graphs/exec.h"

#include "common/base/util.h"
#include "hooks.h"
#include "shim/core/blockers.h"
#include "shim/objects/call_observers.h"
#include "shim/objects/context/context.h"
#include "shim/objects/graphs/clone_map.h"
#include "shim/objects/graphs/graph.h"

struct exec_state {
    struct description *first;  /* as it was instantiated; has the changes to single nodes */
    struct description *update; /* the last that cuGraphExecUpdate was given, or NULL */
    CUgraph rebuilt; /* that a replay instantiated, while the program may name its nodes */
    uint64_t since;  /* by clone_map_now() */
    bool is_checked; /* it has been rebuilt and instantiated, and has not changed since */
    atomic_bool is_deferred;
    struct user_objects user_objects;
    char problem[160];
};

static struct object *exec_of(CUgraphExec handle) {
    struct object *exec = object_find_typed(handle, RECORD_GRAPH_EXEC);
    return exec && exec->extra ? exec : NULL;
}

/* Keeps the first failure as the reason why it cannot be replayed. */
static void note_problem(struct object *exec, int result) {
    struct exec_state *state = exec->extra;
    if (result == 0 || exec->problem)
        return;
    (void)snprintf(state->problem, sizeof state->problem, "a graph with %.140s", failure_text());
    exec->problem = state->problem;
}

static void instantiated(CUgraphExec *handle, CUgraph graph, uint64_t flags) {
    struct object *context = context_of_new_object("cuGraphInstantiate");
    struct exec_state *state = context ? calloc(1, sizeof *state) : NULL;
    struct object *exec = state ? object_claim(RECORD_GRAPH_EXEC, *handle, context) : NULL;
    *handle = exec ? object_handle(exec) : to_program(*handle);
    if (!exec) {
        blocker_note(BLOCKER_UNSEEN_OBJECT, "cuGraphInstantiate");
        free(state);
        return;
    }
    exec->extra = state;
    state->since = clone_map_now();
    exec->record.graph.flags = flags & ~(uint64_t)CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD;
    if (flags & CUDA_GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH)
        exec->problem = "a graph that the device may launch";
    note_problem(exec, graph_read(graph, object_handle(context), &state->first));
    exec->record.graph.nodes = state->first ? state->first->count : 0;
    user_objects_add_all(&state->user_objects, graph_user_objects(graph));
}

void note_cuGraphInstantiate(CUgraphExec *phGraphExec, CUgraph hGraph) {
    instantiated(phGraphExec, hGraph, 0);
}

void note_cuGraphInstantiateWithFlags(CUgraphExec *phGraphExec, CUgraph hGraph,
                                      unsigned long long flags) {
    instantiated(phGraphExec, hGraph, flags);
}

void note_cuGraphInstantiateWithParams(CUgraphExec *phGraphExec, CUgraph hGraph,
                                       CUDA_GRAPH_INSTANTIATE_PARAMS *instantiateParams) {
    instantiated(phGraphExec, hGraph, instantiateParams->flags);
}

CUresult hook_cuGraphExecDestroy(CUgraphExec hGraphExec) {
    struct object *exec = exec_of(hGraphExec);
    if (exec && exec_is_deferred(exec))
        return object_destroyed(exec, CUDA_SUCCESS);
    CUgraph rebuilt = exec ? ((struct exec_state *)exec->extra)->rebuilt : NULL;
    CUresult status = OBJECT_DESTROY(exec, driver.cuGraphExecDestroy(to_driver(hGraphExec)));
    if (rebuilt && status == CUDA_SUCCESS)
        (void)driver.cuGraphDestroy(rebuilt);
    return status;
}

CUgraphNode to_driver_exec_node(CUgraphExec handle, CUgraphNode node) {
    const struct object *exec = objects_translated ? exec_of(handle) : NULL;
    struct exec_state *state = exec ? exec->extra : NULL;
    const struct node *described =
        state && state->rebuilt && clone_map_node_lasted(node, state->since)
            ? description_find(state->first, node)
            : NULL;
    return described ? described->instantiated : to_driver(node);
}

static int drop_change(struct node *node, void *context) {
    (void)context;
    action_free(TAKE(node->change));
    return 0;
}

void note_cuGraphExecUpdate(CUgraphExec hGraphExec, CUgraph hGraph) {
    struct object *exec = exec_of(hGraphExec);
    if (!exec)
        return;
    struct exec_state *state = exec->extra;
    state->is_checked = false;
    description_free(TAKE(state->update));
    note_problem(exec, graph_read(hGraph, object_handle(exec->owner), &state->update));
    (void)description_visit(state->first, drop_change, NULL);

    struct user_objects replaced = state->user_objects;
    state->user_objects = (struct user_objects){0};
    user_objects_add_all(&state->user_objects, graph_user_objects(hGraph));
    user_objects_clear(&replaced);
}

/* NULL if there is nothing to keep up to date. */
static struct node *node_of(struct object *exec, CUgraphNode handle) {
    struct exec_state *state = exec ? exec->extra : NULL;
    struct node *node = state && state->first ? description_find(state->first, handle) : NULL;
    if (state)
        state->is_checked = false;
    if (state && !node)
        note_problem(exec, fail(OUTCOME_REFUSED, "an update to a node that it was not made from"));
    return node;
}

void note_cuGraphExecNodeSetParams(CUgraphExec hGraphExec, CUgraphNode hNode,
                                   CUgraphNodeParams *nodeParams) {
    struct object *exec = exec_of(hGraphExec);
    struct node *node = node_of(exec, hNode);
    if (!node)
        return;
    action_free(TAKE(node->change));
    (void)description_visit(node->action->child, drop_change, NULL);
    note_problem(exec, action_new(nodeParams, object_handle(exec->owner), &node->change));
    if (nodeParams->type == CU_GRAPH_NODE_TYPE_GRAPH)
        user_objects_add_all(&((struct exec_state *)exec->extra)->user_objects,
                             graph_user_objects(nodeParams->graph.graph));
}

void note_cuGraphNodeSetEnabled(CUgraphExec hGraphExec, CUgraphNode hNode, unsigned int isEnabled) {
    struct node *node = node_of(exec_of(hGraphExec), hNode);
    if (node)
        node->disabled = !isEnabled;
}

int exec_tear_down(struct object *exec) {
    struct exec_state *state = exec->extra;
    TRY(DRIVER_CALL(cuGraphExecDestroy, exec->real));
    if (state->rebuilt)
        (void)driver.cuGraphDestroy(TAKE(state->rebuilt));
    object_tear_down(exec);
    return 0;
}

static int apply_update(struct exec_state *state, CUgraphExec real) {
    TRY(rebuild_graph(state->update));
    int result = user_objects_attach(&state->user_objects, state->update->rebuilt);
    if (result == 0)
        result = DRIVER_CALL(cuGraphExecUpdate_v2, real, state->update->rebuilt,
                             &(CUgraphExecUpdateResultInfo){0});
    rebuild_destroy(state->update);
    return result;
}

static int change_node(struct node *node, void *real) {
    return rebuild_apply_change(real, node);
}

/* From the graph that was rebuilt from `first`. The caller destroys what it gets, even if this
 * fails. */
static int instantiate(struct object *exec, CUgraphExec *ret_real) {
    struct exec_state *state = exec->extra;
    TRY(user_objects_attach(&state->user_objects, state->first->rebuilt));
    TRY(DRIVER_CALL(cuGraphInstantiateWithFlags, ret_real, state->first->rebuilt,
                    exec->record.graph.flags));
    user_objects_detach(&state->user_objects, state->first->rebuilt);
    if (state->update)
        TRY(apply_update(state, *ret_real));
    return description_visit(state->first, change_node, *ret_real);
}

static int has_no_change(struct node *node, void *context) {
    (void)context;
    return node->change ? -1 : 0;
}

/* What a node refers to may go at any time, and building shows that. Instantiating costs more, and
 * need be shown only once for a graph that was never updated. */
int exec_try_rebuild(struct object *exec) {
    struct exec_state *state = exec->extra;
    CUgraphExec real = NULL;
    TRY(rebuild_graph(state->first));
    int result = state->is_checked ? 0 : instantiate(exec, &real);
    if (real)
        (void)driver.cuGraphExecDestroy(real);
    rebuild_destroy(state->first);
    state->is_checked =
        result == 0 && !state->update && description_visit(state->first, has_no_change, NULL) == 0;
    return result < 0
               ? fail(-result, "something that the driver will not do again (%s)", failure_text())
               : 0;
}

static int keep_rebuilt(struct node *node, void *context) {
    (void)context;
    node->instantiated = node->rebuilt;
    return 0;
}

static int replay_exec(struct object *exec) {
    struct exec_state *state = exec->extra;
    CUgraphExec real = NULL;
    if (!state)
        return fail(OUTCOME_REFUSED, "only its own process has its nodes");
    TRY(rebuild_graph(state->first));
    int result = instantiate(exec, &real);
    if (result == 0)
        result = object_set_real(exec, real);
    if (result < 0 && real)
        (void)driver.cuGraphExecDestroy(real);
    if (result < 0 || !object_find(state->first->handle))
        rebuild_destroy(state->first);
    state->rebuilt = state->first->rebuilt;
    (void)description_visit(state->first, keep_rebuilt, NULL);
    if (result == 0)
        state->is_deferred = false;
    return result;
}

int exec_visit(struct object *exec, int (*visit)(struct node *node, void *context), void *context) {
    struct exec_state *state = exec->extra;
    if (!state)
        return fail(OUTCOME_REFUSED, "only its own process has its nodes");
    TRY(description_visit(state->first, visit, context));
    return description_visit(state->update, visit, context);
}

void exec_defer(struct object *exec) {
    ((struct exec_state *)exec->extra)->is_deferred = exec->torn_down;
}

bool exec_is_deferred(const struct object *exec) {
    const struct exec_state *state = exec->extra;
    return state && state->is_deferred;
}

static void forget_exec(struct object *exec) {
    struct exec_state *state = exec->extra;
    if (state) {
        user_objects_clear(&state->user_objects);
        description_free(state->first);
        description_free(state->update);
    }
}

const struct kind exec_kind = {.has_handle = true, .replay = replay_exec, .forget = forget_exec};
