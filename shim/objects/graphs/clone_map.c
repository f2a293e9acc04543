#include "shim/objects/graphs/clone_map.h"

#include "common/base/util.h"
#include "hooks.h"
#include "shim/core/blockers.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct handle_map destroyed_at;
static _Atomic uint64_t ticks;

uint64_t clone_map_now(void) {
    return ticks;
}

bool clone_map_node_lasted(CUgraphNode handle, uint64_t since) {
    return (uintptr_t)handle_map_get(&destroyed_at, handle) <= since;
}

CUresult hook_cuGraphDestroyNode(CUgraphNode hNode) {
    struct object *node = object_find_typed(hNode, RECORD_FOREIGN);
    LOCK_SCOPE(&lock);
    CUresult status = OBJECT_DESTROY(node, driver.cuGraphDestroyNode(to_driver(hNode)));
    if (status == CUDA_SUCCESS && handle_map_reserve(&destroyed_at))
        handle_map_put(&destroyed_at, hNode, (void *)++ticks);
    else if (status == CUDA_SUCCESS)
        blocker_note(BLOCKER_NO_MEMORY, "cuGraphDestroyNode");
    return status;
}

struct clone_map {
    uint64_t since;
    size_t count;
    struct node_pair {
        CUgraphNode original, clone;
    } pairs[];
};

static int compare_originals(const void *a, const void *b) {
    uintptr_t first = (uintptr_t)((const struct node_pair *)a)->original;
    uintptr_t second = (uintptr_t)((const struct node_pair *)b)->original;
    return (first > second) - (first < second);
}

struct clone_map *clone_map_of_clone(CUgraph real_clone, CUgraph real_original) {
    size_t count = 0;
    (void)driver.cuGraphGetNodes(real_original, NULL, &count);
    AUTO_FREE CUgraphNode *nodes = calloc(count + 1, sizeof *nodes);
    struct clone_map *map = nodes ? calloc(1, sizeof *map + count * sizeof *map->pairs) : NULL;
    if (!map || count == 0 || driver.cuGraphGetNodes(real_original, nodes, &count))
        return map;
    map->since = ticks;
    for (size_t i = 0; i < count; i++) {
        CUgraphNode clone = NULL;
        if (driver.cuGraphNodeFindInClone(&clone, nodes[i], real_clone) == CUDA_SUCCESS)
            map->pairs[map->count++] = (struct node_pair){to_program(nodes[i]), to_program(clone)};
    }
    qsort(map->pairs, map->count, sizeof *map->pairs, compare_originals);
    return map;
}

CUgraphNode clone_map_find(const struct clone_map *map, CUgraphNode original) {
    const struct node_pair *found = bsearch(&(struct node_pair){.original = original}, map->pairs,
                                            map->count, sizeof *found, compare_originals);
    bool stands = found && clone_map_node_lasted(original, map->since) &&
                  clone_map_node_lasted(found->clone, map->since);
    return stands ? found->clone : NULL;
}
