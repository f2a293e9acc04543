/* Graphs of any shape. Their nodes give the same result in any order: kernels add to the first
 * word, and a memset gives another word a value that depends only on which it is. */
#include "moves.h"

#define NODES 5
#define WORDS 64

static struct place {
    CUgraph graph;
    CUgraphExec exec;
    struct node {
        CUgraphNode handle;
        unsigned born;
        bool is_in_exec;
    } nodes[NODES];
} places[PLACES];

static CUfunction add_to;
static CUdeviceptr words;

#define RANDOM_KERNEL                                                                              \
    (&(CUDA_KERNEL_NODE_PARAMS){.func = add_to,                                                    \
                                .gridDimX = 1,                                                     \
                                .gridDimY = 1,                                                     \
                                .gridDimZ = 1,                                                     \
                                .blockDimX = 1,                                                    \
                                .blockDimY = 1,                                                    \
                                .blockDimZ = 1,                                                    \
                                .kernelParams =                                                    \
                                    ARGUMENTS(&words, &(uint32_t){(uint32_t)below(1000000)})})

static CUDA_MEMSET_NODE_PARAMS random_memset(void) {
    unsigned word = 1 + (unsigned)below(WORDS - 1);
    return (CUDA_MEMSET_NODE_PARAMS){.dst = words + word * sizeof(uint32_t),
                                     .value = word,
                                     .elementSize = 4,
                                     .width = 1,
                                     .height = 1};
}

static struct node *any_node(struct place *place) {
    return &place->nodes[below(NODES)];
}

static void make_graph(struct place *place) {
    const struct place *other = &places[below(PLACES)];
    if (!other->graph || below(2)) {
        if (!TRIED(cuGraphCreate(&place->graph, !below(4))))
            place->graph = NULL;
        return;
    }
    CHECK(cuGraphClone(&place->graph, other->graph));
    for (size_t i = 0; i < NODES; i++) {
        place->nodes[i].born = other->nodes[i].born;
        if (other->nodes[i].handle)
            CHECK(cuGraphNodeFindInClone(&place->nodes[i].handle, other->nodes[i].handle,
                                         place->graph));
    }
}

static void destroy_graph(struct place *place) {
    if (!below(4) && TRIED(cuGraphDestroy(place->graph)))
        *place = (struct place){.exec = place->exec};
}

/* A dependency that is given twice is an error. */
static void toggle_node(struct place *place) {
    struct node *node = any_node(place);
    CUgraphNode after[2], *handle = &node->handle;
    CUDA_MEMSET_NODE_PARAMS set = random_memset();
    size_t count = 0, type = below(4);
    if (*handle) {
        if (!below(4) && TRIED(cuGraphDestroyNode(*handle)))
            *node = (struct node){0};
        return;
    }
    for (size_t i = 0; i < COUNT_OF(after); i++) {
        after[count] = any_node(place)->handle;
        count += after[count] != NULL;
    }
    node->born = moves_made;
    if (!TRIED(type == 0 ? cuGraphAddEmptyNode(handle, place->graph, after, count)
               : type == 1
                   ? cuGraphAddMemsetNode(handle, place->graph, after, count, &set, context)
                   : cuGraphAddKernelNode(handle, place->graph, after, count, RANDOM_KERNEL)))
        *handle = NULL;
}

/* Edges lead only to newer nodes, so there is never a cycle. */
static void toggle_edge(struct place *place) {
    const struct node *from = any_node(place), *to = any_node(place);
    if (!from->handle || !to->handle || from->born >= to->born)
        return;
    (void)TRIED(below(2)
                    ? cuGraphAddDependencies(place->graph, &from->handle, &to->handle, NULL, 1)
                    : cuGraphRemoveDependencies(place->graph, &from->handle, &to->handle, NULL, 1));
}

static unsigned set_of(const struct place *place, const CUgraphNode *handles, size_t count) {
    unsigned set = 0;
    for (size_t i = 0; i < count; i++)
        for (unsigned slot = 0; slot < NODES; slot++)
            set |= (unsigned)(handles[i] && handles[i] == place->nodes[slot].handle) << slot;
    return set;
}

static void ask(struct place *place) {
    CUgraphNode node = any_node(place)->handle, found[NODES];
    CUDA_KERNEL_NODE_PARAMS kernel;
    CUgraphNodeType type;
    size_t count = NODES;
    CHECK(cuGraphGetRootNodes(place->graph, found, &count));
    SAY(set_of(place, found, count));
    CHECK(cuGraphGetEdges(place->graph, NULL, NULL, NULL, &count));
    SAY(count);
    if (!node)
        return;
    count = NODES;
    CHECK(cuGraphNodeGetDependencies(node, found, NULL, &count));
    SAY(set_of(place, found, count));
    CHECK(cuGraphNodeGetType(node, &type));
    SAY(type);
    if (TRIED(cuGraphKernelNodeGetParams(node, &kernel)))
        SAY(*(uint32_t *)kernel.kernelParams[1] + (kernel.func == add_to));
}

/* The parameters may be for a node of another type. */
static void edit_node(struct place *place) {
    CUgraphNode node = any_node(place)->handle;
    CUDA_MEMSET_NODE_PARAMS set = random_memset();
    if (node)
        (void)TRIED(below(3) ? cuGraphKernelNodeSetParams(node, RANDOM_KERNEL)
                             : cuGraphMemsetNodeSetParams(node, &set));
}

static void instantiate(struct place *place) {
    if (place->exec && below(3))
        return;
    if (place->exec)
        CHECK(cuGraphExecDestroy(place->exec));
    CHECK(cuGraphInstantiate(&place->exec, place->graph, 0));
    for (size_t i = 0; i < NODES; i++)
        place->nodes[i].is_in_exec = place->nodes[i].handle != NULL;
}

static void edit_exec(struct place *place) {
    const struct node *node = any_node(place);
    CUDA_MEMSET_NODE_PARAMS set = random_memset();
    unsigned enabled;
    if (!node->is_in_exec)
        return;
    if (TRIED(cuGraphNodeGetEnabled(place->exec, node->handle, &enabled)))
        SAY(enabled);
    if (below(2))
        (void)TRIED(cuGraphNodeSetEnabled(place->exec, node->handle, (unsigned)below(2)));
    else if (below(3))
        (void)TRIED(cuGraphExecKernelNodeSetParams(place->exec, node->handle, RANDOM_KERNEL));
    else
        (void)TRIED(cuGraphExecMemsetNodeSetParams(place->exec, node->handle, &set, context));
}

/* Which of several misfits is named is left open, but it is one of the graph's nodes. */
static void update_exec(struct place *place) {
    CUgraphExec exec = places[below(PLACES)].exec;
    CUgraphExecUpdateResultInfo info = {0};
    if (below(2))
        exec = place->exec;
    if (exec && !TRIED(cuGraphExecUpdate(exec, place->graph, &info)))
        SAY(!info.errorNode || set_of(place, &info.errorNode, 1));
}

/* Without the waits, even a run without the library can read zeros now and then. */
static void run(struct place *place) {
    if (!place->exec)
        return;
    CHECK(cuMemsetD32(words, 0, WORDS));
    CHECK(cuCtxSynchronize());
    CHECK(cuGraphLaunch(place->exec, NULL));
    CHECK(cuCtxSynchronize());
    SAY(digest_device(words, WORDS * sizeof(uint32_t)));
}

void move_graphs(void) {
    static void (*const moves[])(struct place *) = {
        destroy_graph, toggle_node, toggle_node, toggle_node, toggle_edge, toggle_edge, ask,
        edit_node,     instantiate, edit_exec,   edit_exec,   update_exec, run,         run,
    };
    if (!add_to) {
        add_to = function_of(module, "add_to");
        words = allocate(WORDS * sizeof(uint32_t));
    }
    struct place *place = &places[below(PLACES)];
    if (place->graph)
        moves[below(COUNT_OF(moves))](place);
    else
        make_graph(place);
}
