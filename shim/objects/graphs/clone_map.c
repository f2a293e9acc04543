#include "shim/objects/graphs/clone_map.h"

#include "common/base/util.h"
#include "hooks.h"
#include "shim/core/blockers.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct handle_map times_of_death;
static _Atomic uint64_t ticks;

uint64_t clone_map_now(void) {
    return ticks;
}

bool node_has_lasted(CUgraphNode handle, uint64_t since) {
    return (uintptr_t)handle_map_get(&times_of_death, handle) <= since;
}

CUresult hook_cuGraphDestroyNode(CUgraphNode hNode) {
    struct object *node = object_find_typed(hNode, RECORD_FOREIGN);
    LOCK_SCOPE(&lock);
    CUresult status = OBJECT_DESTROY(node, driver.cuGraphDestroyNode(to_driver(hNode)));
    if (status == CUDA_SUCCESS && handle_map_reserve(&times_of_death))
        handle_map_put(&times_of_death, hNode, (void *)++ticks);
    else if (status == CUDA_SUCCESS)
        blocker_note(BLOCKER_NO_MEMORY, "cuGraphDestroyNode");
    return status;
}

struct clone_map {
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

struct clone_map *clone_map_of_clone(CUgraph real_clone, CUgraph real_original) {
    size_t count = 0;
    (void)driver.cuGraphGetNodes(real_original, NULL, &count);
    AUTO_FREE CUgraphNode *nodes = calloc(count + 1, sizeof *nodes);
    struct clone_map *clone_map =
        nodes ? calloc(1, sizeof *clone_map + count * sizeof *clone_map->descents) : NULL;
    if (!clone_map || count == 0 || driver.cuGraphGetNodes(real_original, nodes, &count))
        return clone_map;
    clone_map->since = ticks;
    for (size_t i = 0; i < count; i++) {
        CUgraphNode clone = NULL;
        if (driver.cuGraphNodeFindInClone(&clone, nodes[i], real_clone) == CUDA_SUCCESS)
            clone_map->descents[clone_map->count++] =
                (struct descent){to_program(nodes[i]), to_program(clone)};
    }
    qsort(clone_map->descents, clone_map->count, sizeof *clone_map->descents, compare_originals);
    return clone_map;
}

CUgraphNode clone_map_find(const struct clone_map *clone_map, CUgraphNode original) {
    const struct descent *found =
        bsearch(&(struct descent){.original = original}, clone_map->descents, clone_map->count,
                sizeof *found, compare_originals);
    bool stands = found && node_has_lasted(original, clone_map->since) &&
                  node_has_lasted(found->clone, clone_map->since);
    return stands ? found->clone : NULL;
}
