/* User objects, each with another kind of owner. `count` reports how often each one's destructor
 * has run, and the other commands drop references. */
#include <stdatomic.h>

#include "harness/gpu.h"

enum {
    OF_PROGRAM,
    OF_GRAPH,
    OF_EXEC,
    OF_CLONE,
    OF_PARENT,
    RELEASED_BY_HAND,
    OBJECT_COUNT
};

static const char *const names[] = {"program", "graph", "exec", "clone", "parent", "by_hand"};
static atomic_uint destroyed[OBJECT_COUNT];
static CUuserObject objects[OBJECT_COUNT];
static CUgraph graph, cloned, parent, keeper;
static CUgraphExec exec;

static void note_destruction(void *count) {
    ++*(atomic_uint *)count;
}

static CUgraph new_owner(CUuserObject object) {
    CUgraph owner;
    CUgraphNode node;
    CHECK(cuGraphCreate(&owner, 0));
    CHECK(cuGraphAddEmptyNode(&node, owner, NULL, 0));
    CHECK(cuGraphRetainUserObject(owner, object, 1, CU_GRAPH_USER_OBJECT_MOVE));
    return owner;
}

static void count(void) {
    CHECK(cuCtxSynchronize());
    for (size_t i = 0; i < OBJECT_COUNT; i++)
        report(destroyed[i], "%s", names[i]);
}

/* Leaves each object one reference. */
static void release_spares(void) {
    CHECK(cuUserObjectRelease(objects[OF_PROGRAM], 2));
    CHECK(cuGraphReleaseUserObject(keeper, objects[RELEASED_BY_HAND], 2));
    CHECK(cuGraphLaunch(exec, NULL));
    CHECK(cuCtxSynchronize());
}

static void release_all(void) {
    CHECK(cuUserObjectRelease(objects[OF_PROGRAM], 1));
    CHECK(cuGraphReleaseUserObject(keeper, objects[RELEASED_BY_HAND], 1));
    CHECK(cuGraphDestroy(graph));
    CHECK(cuGraphExecDestroy(exec));
    CHECK(cuGraphDestroy(cloned));
    CHECK(cuGraphDestroy(parent));
}

int main(void) {
    CUgraphNode child;
    open_gpu();
    for (size_t i = 0; i < OBJECT_COUNT; i++)
        CHECK(cuUserObjectCreate(&objects[i], &destroyed[i], note_destruction, 1,
                                 CU_USER_OBJECT_NO_DESTRUCTOR_SYNC));
    CHECK(cuUserObjectRetain(objects[OF_PROGRAM], 2));
    graph = new_owner(objects[OF_GRAPH]);
    keeper = new_owner(objects[RELEASED_BY_HAND]);
    CHECK(cuGraphRetainUserObject(keeper, objects[RELEASED_BY_HAND], 2, 0));
    CUgraph sources[] = {new_owner(objects[OF_EXEC]), new_owner(objects[OF_CLONE]),
                         new_owner(objects[OF_PARENT])};
    CHECK(cuGraphInstantiate(&exec, sources[0], 0));
    CHECK(cuGraphClone(&cloned, sources[1]));
    CHECK(cuGraphCreate(&parent, 0));
    CHECK(cuGraphAddChildGraphNode(&child, parent, NULL, 0, sources[2]));
    for (size_t i = 0; i < COUNT_OF(sources); i++)
        CHECK(cuGraphDestroy(sources[i]));
    return serve(COMMANDS({"count", count}, {"release_spares", release_spares},
                          {"release_all", release_all}),
                 NULL);
}
