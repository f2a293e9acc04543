/* A graph that could not be built again would be found only when the old one is gone. So each is
 * built once beforehand, and thrown away. */
#include "common/base/util.h"
#include "shim/engine/steps.h"
#include "shim/graphs/exec.h"
#include "shim/graphs/graph.h"

static struct object *first_context(void) {
    FOR_EACH_OBJECT(object)
        if (context_is_active(object))
            return object;
    return NULL;
}

static int rehearse(struct object *object, struct object *context,
                    const struct alias_table *aliases) {
    if (!context)
        return fail(OUTCOME_REFUSED, "no context");
    TRY(enter_context_of(context));
    return object->record.type == RECORD_GRAPH
               ? graph_rehearse(object, object_handle(context), aliases)
               : exec_rehearse(object, aliases);
}

int graphs_rehearse(struct reasons *reasons) {
    AUTO_FREE struct object **graphs = NULL;
    size_t count = 0;
    TRY(objects_by_address(GRAPH_TYPES, &graphs, &count));
    AUTO_FREE struct alias_table *aliases = count ? aliases_reversed() : NULL;
    struct object *first = first_context();
    if (count && !aliases)
        return fail_memory();
    for (size_t i = 0; i < count; i++) {
        if (rehearse(graphs[i], graphs[i]->owner ? graphs[i]->owner : first, aliases) < 0) {
            reasons_add(reasons, BARS_REPLAY, "a graph with %s", failure_text());
            break;
        }
    }
    return 0;
}

int graphs_tear_down(void) {
    FOR_EACH_OBJECT(object) {
        if (object->torn_down || !object_is_saved_as(object, GRAPH_TYPES))
            continue;
        TRY(enter_context_of(object->owner ? object : first_context()));
        TRY(object->owner ? exec_tear_down(object) : graph_tear_down(object));
    }
    return 0;
}
