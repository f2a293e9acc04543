#include "shim/objects/graphs/clone_map.h"

#include "common/base/util.h"
#include "hooks.h"
#include "shim/core/blockers.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct handle_map times_of_death;
static _Atomic uint64_t ticks;

uint64_t lineage_now(void) {
    return ticks;
}

bool node_has_lasted(CUgraphNode handle, uint64_t since) {
    return (uintptr_t)handle_map_get(&times_of_death, handle) <= since;
}

CUresult hook_cuGraphDestroyNode(CUgraphNode hNode) {
    struct object *node = object_find_typed(hNode, RECORD_FOREIGN);
    LOCK_SCOPE(&lock);
    CUresult status = OBJECT_DESTROY(node, driver.cuGraphDestroyNode(inward(hNode)));
    if (status == CUDA_SUCCESS && handle_map_reserve(&times_of_death))
        handle_map_put(&times_of_death, hNode, (void *)++ticks);
    else if (status == CUDA_SUCCESS)
        obstacle_note(OBSTACLE_NO_MEMORY, "cuGraphDestroyNode");
    return status;
}

struct lineage {
    uint64_t since;
    size_t count;
    struct descent {
        CUgraphNode original, clone;
    } descents[];
};

static int compare_originals(const void *a, const void *b) {
    uintptr_t first = (uintptr_t)((const struct descent *)a)->original;
    uintptr_t second = (uintptr_t)((const struct descent *)b)->original;
    return (first > second) - (first < second);
}

struct lineage *lineage_of_clone(CUgraph real_clone, CUgraph real_original) {
    size_t count = 0;
    (void)driver.cuGraphGetNodes(real_original, NULL, &count);
    AUTO_FREE CUgraphNode *nodes = calloc(count + 1, sizeof *nodes);
    struct lineage *lineage =
        nodes ? calloc(1, sizeof *lineage + count * sizeof *lineage->descents) : NULL;
    if (!lineage || count == 0 || driver.cuGraphGetNodes(real_original, nodes, &count))
        return lineage;
    lineage->since = ticks;
    for (size_t i = 0; i < count; i++) {
        CUgraphNode clone = NULL;
        if (driver.cuGraphNodeFindInClone(&clone, nodes[i], real_clone) == CUDA_SUCCESS)
            lineage->descents[lineage->count++] =
                (struct descent){outward(nodes[i]), outward(clone)};
    }
    qsort(lineage->descents, lineage->count, sizeof *lineage->descents, compare_originals);
    return lineage;
}

CUgraphNode lineage_find(const struct lineage *lineage, CUgraphNode original) {
    const struct descent *found =
        bsearch(&(struct descent){.original = original}, lineage->descents, lineage->count,
                sizeof *found, compare_originals);
    bool stands = found && node_has_lasted(original, lineage->since) &&
                  node_has_lasted(found->clone, lineage->since);
    return stands ? found->clone : NULL;
}
