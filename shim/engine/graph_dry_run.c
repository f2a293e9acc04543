#include "shim/engine/graph_dry_run.h"

#include "common/base/util.h"
#include "shim/engine/replay.h"
#include "shim/objects/graphs/deferred.h"
#include "shim/objects/graphs/exec.h"
#include "shim/objects/graphs/graph.h"

static struct object *first_context(void) {
    FOR_EACH_OF(object, RECORD_CONTEXT)
        if (context_is_active(object))
            return object;
    return NULL;
}

static int try_rebuild(struct object *object, struct object *context) {
    if (!context)
        return fail(OUTCOME_REFUSED, "no context");
    TRY(enter_context_of(context));
    return object->owner ? exec_try_rebuild(object)
                         : graph_try_rebuild(object, object_handle(context));
}

int graphs_try_rebuild(struct reasons *reasons) {
    AUTO_FREE struct object **graphs = NULL;
    size_t count = 0;
    TRY(objects_by_address(execs_are_unchanged ? RECORD_BIT(GRAPH) : GRAPH_TYPES, &graphs, &count));
    struct object *first = first_context();
    for (size_t i = 0; i < count; i++) {
        if (try_rebuild(graphs[i], graphs[i]->owner ? graphs[i]->owner : first) < 0) {
            reasons_add(reasons, BLOCKS_REPLAY, "a graph with %s", failure_text());
            break;
        }
    }
    return 0;
}

/* An instantiated graph that outlived its graph here would not know the nodes of the new one. */
int graphs_tear_down(void) {
    FOR_EACH_OF(object, RECORD_GRAPH_EXEC) {
        if (!object->torn_down) {
            TRY(enter_context_of(object));
            TRY(exec_tear_down(object));
        }
    }
    FOR_EACH_OF(object, RECORD_GRAPH)
        if (!object->torn_down)
            TRY(graph_tear_down(object));
    return 0;
}
