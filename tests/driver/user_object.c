#include "tests/driver/user_object.h"

#include "tests/driver/graph.h"

struct destructor {
    CUhostFn function;
    void *data;
};

struct user_object {
    struct object object;
    struct destructor destructor;
    uint64_t owned, held; /* the program's references, and those of graphs and launches */
};

struct user_hold {
    struct user_object *object;
    uint64_t count;
    struct user_hold *next;
};

#define FIND_USER_OBJECT(variable, handle, count)                                                  \
    REQUIRE((count) > 0 && (count) <= INT32_MAX, INVALID_VALUE);                                   \
    FIND_GIVEN(user_object, variable, KIND_USER_OBJECT, handle)

static void *run_destructor(void *argument) {
    AUTO_FREE struct destructor *destructor = argument;
    in_host_function = true;
    destructor->function(destructor->data);
    return NULL;
}

static void destroy_if_unused(struct user_object *object) {
    if (object->owned || object->held)
        return;
    if (thread_start_detached("destructor", run_destructor,
                              duplicate(&object->destructor, sizeof object->destructor)) < 0)
        abort();
    object_destroy(object);
}

static void hold(struct user_hold **holds, struct user_object *object, uint64_t count) {
    struct user_hold *found;
    LL_SEARCH_SCALAR(*holds, found, object, object);
    if (!found) {
        found = allocate(sizeof *found);
        found->object = object;
        LL_PREPEND(*holds, found);
    }
    found->count += count;
    object->held += count;
}

static void let_go(struct user_hold **holds, struct user_hold *found, uint64_t count) {
    found->object->held -= count;
    destroy_if_unused(found->object);
    found->count -= count;
    if (!found->count) {
        LL_DELETE(*holds, found);
        free(found);
    }
}

void user_holds_copy(struct user_hold **to, const struct user_hold *from) {
    for (; from; from = from->next)
        hold(to, from->object, from->count);
}

void user_holds_drop(struct user_hold **holds) {
    while (*holds)
        let_go(holds, *holds, (*holds)->count);
}

static void drop_launch_holds(void *holds) {
    user_holds_drop(holds);
}

void user_holds_keep_until_done(const struct user_hold *holds, struct queue *queue) {
    struct user_hold *copies = NULL;
    user_holds_copy(&copies, holds);
    if (copies)
        queue_append(queue, work_finishing(drop_launch_holds, &copies, sizeof copies));
}

CUresult cuUserObjectCreate(CUuserObject *ret_handle, void *data, CUhostFn destroy, unsigned count,
                            unsigned flags) {
    ENTER();
    REQUIRE(ret_handle && destroy && count && count <= INT32_MAX &&
                flags == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC,
            INVALID_VALUE);
    struct user_object *object = object_new(KIND_USER_OBJECT, sizeof *object, NULL, NULL);
    object->destructor = (struct destructor){destroy, data};
    object->owned = count;
    return ANSWER(ret_handle, object->object.handle);
}

CUresult cuUserObjectRetain(CUuserObject handle, unsigned count) {
    ENTER();
    FIND_USER_OBJECT(object, handle, count);
    object->owned += count;
    return CUDA_SUCCESS;
}

CUresult cuUserObjectRelease(CUuserObject handle, unsigned count) {
    ENTER();
    FIND_USER_OBJECT(object, handle, count);
    REQUIRE(count <= object->owned, INVALID_VALUE);
    object->owned -= count;
    destroy_if_unused(object);
    return CUDA_SUCCESS;
}

CUresult cuGraphRetainUserObject(CUgraph graph_handle, CUuserObject handle, unsigned count,
                                 unsigned flags) {
    ENTER();
    FIND_GRAPH(graph, graph_handle);
    FIND_USER_OBJECT(object, handle, count);
    uint64_t moved = flags ? count : 0;
    REQUIRE(flags <= CU_GRAPH_USER_OBJECT_MOVE && moved <= object->owned, INVALID_VALUE);
    object->owned -= moved;
    hold(&graph->holds, object, count);
    return CUDA_SUCCESS;
}

CUresult cuGraphReleaseUserObject(CUgraph graph_handle, CUuserObject handle, unsigned count) {
    ENTER();
    FIND_GRAPH(graph, graph_handle);
    FIND_USER_OBJECT(object, handle, count);
    struct user_hold *found;
    LL_SEARCH_SCALAR(graph->holds, found, object, object);
    REQUIRE(found && count <= found->count, INVALID_VALUE);
    let_go(&graph->holds, found, count);
    return CUDA_SUCCESS;
}
