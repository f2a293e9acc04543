#include "tests/driver/frontier.h"

static void append_missing(struct frontier *frontier, struct dependencies more) {
    for (size_t i = 0; i < more.count; i++) {
        size_t place = 0;
        while (place < frontier->count && frontier->nodes[place] != more.nodes[i])
            place++;
        if (place < frontier->count)
            continue;
        frontier->nodes[place] = more.nodes[i];
        frontier->data[place] = dependency_data(more, i);
        frontier->count++;
    }
}

static void replace(struct frontier *frontier, struct dependencies first,
                    struct dependencies second) {
    size_t most = first.count + second.count;
    struct frontier merged = {allocate(most * sizeof *merged.nodes),
                              allocate(most * sizeof *merged.data), 0};
    append_missing(&merged, first);
    append_missing(&merged, second);
    frontier_clear(frontier);
    *frontier = merged;
}

void frontier_add(struct frontier *frontier, struct dependencies more) {
    replace(frontier, frontier_view(frontier), more);
}

void frontier_set(struct frontier *frontier, struct dependencies nodes) {
    replace(frontier, nodes, (struct dependencies){0});
}

void frontier_clear(struct frontier *frontier) {
    free(frontier->nodes);
    free(frontier->data);
    *frontier = (struct frontier){0};
}

bool frontier_follows(const struct frontier *frontier, const struct frontier *other,
                      const struct graph *graph) {
    AUTO_FREE struct graph_node **reached = allocate(graph->node_count * sizeof *reached);
    uint64_t seen = new_id();
    size_t count = 0;
    for (; count < frontier->count; count++) {
        reached[count] = object_find(KIND_GRAPH_NODE, frontier->nodes[count]);
        reached[count]->seen = seen;
    }
    for (size_t i = 0; i < count; i++) {
        for (const struct edge *edge = reached[i]->in; edge; edge = edge->next_in) {
            if (edge->from->seen != seen)
                reached[count++] = edge->from;
            edge->from->seen = seen;
        }
    }
    for (size_t i = 0; i < other->count; i++) {
        const struct graph_node *node = object_find(KIND_GRAPH_NODE, other->nodes[i]);
        if (node->seen != seen)
            return false;
    }
    return true;
}
