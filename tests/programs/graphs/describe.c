/* Reports a graph's nodes by their index, and addresses by their place in the scene. */
#include "scene.h"

#define MOST 32

struct nodes {
    CUgraphNode list[MOST];
    size_t count;
};

static size_t index_of(const struct nodes *nodes, CUgraphNode node) {
    size_t index = 0;
    while (index < nodes->count && nodes->list[index] != node)
        index++;
    EXPECT(index < nodes->count);
    return index;
}

/* The driver promises no order. */
static uint64_t set_of(const struct nodes *nodes, const struct nodes *some) {
    uint64_t set = 0;
    for (size_t i = 0; i < some->count; i++)
        set |= 1ULL << index_of(nodes, some->list[i]);
    return set;
}

static uint64_t place_of(const struct scene *scene, CUdeviceptr address) {
    const CUdeviceptr starts[] = {scene->a, scene->b, (uintptr_t)scene->pinned};
    for (size_t i = 0; i < COUNT_OF(starts); i++)
        if (address - starts[i] < SIZE)
            return (i + 1) * SIZE + address - starts[i];
    return address == scene->global;
}

static void describe_attributes(CUgraphNode node) {
    CUkernelNodeAttrValue value = {0};
    if (TRIED(cuGraphKernelNodeGetAttribute(node, CU_LAUNCH_ATTRIBUTE_PRIORITY, &value)))
        SAY(-value.priority);
    if (TRIED(cuGraphKernelNodeGetAttribute(node, CU_LAUNCH_ATTRIBUTE_COOPERATIVE, &value)))
        SAY(value.cooperative);
    if (TRIED(cuGraphKernelNodeGetAttribute(node, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, &value)))
        SAY(value.clusterDim.x);
    if (TRIED(cuGraphKernelNodeGetAttribute(node, CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN, &value)))
        SAY(value.memSyncDomain);
}

static void describe_kernel(const struct scene *scene, CUgraphNode node) {
    CUDA_KERNEL_NODE_PARAMS kernel = {0};
    CHECK(cuGraphKernelNodeGetParams(node, &kernel));
    SAY(kernel.gridDimX * 10000 + kernel.blockDimX);
    SAY(kernel.sharedMemBytes);
    if (SAY(kernel.func == scene->mix) && kernel.kernelParams)
        SAY(*(uint32_t *)kernel.kernelParams[2]);
    if (SAY(kernel.kernelParams != NULL) && kernel.kernelParams)
        SAY(place_of(scene, *(CUdeviceptr *)kernel.kernelParams[0]));
    describe_attributes(node);
}

static void describe_copy(const struct scene *scene, CUgraphNode node) {
    CUDA_MEMCPY3D copy;
    CHECK(cuGraphMemcpyNodeGetParams(node, &copy));
    bool from_host = copy.srcMemoryType == CU_MEMORYTYPE_HOST;
    bool to_host = copy.dstMemoryType == CU_MEMORYTYPE_HOST;
    SAY(place_of(scene, from_host ? (uintptr_t)copy.srcHost : copy.srcDevice));
    SAY(place_of(scene, to_host ? (uintptr_t)copy.dstHost : copy.dstDevice));
    SAY(copy.WidthInBytes);
    SAY(copy.Height);
}

static void describe_work(const struct scene *scene, CUgraphNode node) {
    CUgraphNodeType type;
    CUDA_MEMSET_NODE_PARAMS set;
    CUDA_HOST_NODE_PARAMS host;
    CUevent event;
    CHECK(cuGraphNodeGetType(node, &type));
    switch (SAY(type)) {
    case CU_GRAPH_NODE_TYPE_KERNEL:
        describe_kernel(scene, node);
        break;
    case CU_GRAPH_NODE_TYPE_MEMCPY:
        describe_copy(scene, node);
        break;
    case CU_GRAPH_NODE_TYPE_MEMSET:
        CHECK(cuGraphMemsetNodeGetParams(node, &set));
        SAY(place_of(scene, set.dst));
        SAY(set.value);
        SAY(set.width * set.height * set.elementSize);
        break;
    case CU_GRAPH_NODE_TYPE_HOST:
        CHECK(cuGraphHostNodeGetParams(node, &host));
        SAY(host.fn == stir);
        SAY(place_of(scene, (uintptr_t)host.userData));
        break;
    case CU_GRAPH_NODE_TYPE_GRAPH:
        describe(scene, embedded_in(node));
        break;
    case CU_GRAPH_NODE_TYPE_EVENT_RECORD:
        CHECK(cuGraphEventRecordNodeGetEvent(node, &event));
        SAY((event == scene->events[0]) + 2 * (event == scene->events[1]));
        break;
    case CU_GRAPH_NODE_TYPE_WAIT_EVENT:
        CHECK(cuGraphEventWaitNodeGetEvent(node, &event));
        SAY((event == scene->events[0]) + 2 * (event == scene->events[1]));
        break;
    default:
        break;
    }
}

static void describe_neighbours(const struct nodes *nodes, CUgraphNode node) {
    struct nodes before = {.count = MOST}, after = {.count = MOST};
    CUgraphEdgeData data[MOST];
    CHECK(cuGraphNodeGetDependencies(node, before.list, data, &before.count));
    CHECK(cuGraphNodeGetDependentNodes(node, after.list, data, &after.count));
    SAY(set_of(nodes, &before));
    SAY(set_of(nodes, &after));
}

static void describe_edges(const struct nodes *nodes, CUgraph graph) {
    CUgraphNode from[MOST], to[MOST];
    CUgraphEdgeData data[MOST];
    size_t count = MOST;
    uint64_t sum = 0;
    CHECK(cuGraphGetEdges(graph, from, to, data, &count));
    for (size_t i = 0; i < count; i++) {
        uint32_t edge[] = {(uint32_t)index_of(nodes, from[i]), (uint32_t)index_of(nodes, to[i]),
                           data[i].type, data[i].from_port};
        sum += digest_host(edge, sizeof edge);
    }
    SAY(count);
    SAY(sum);
}

void describe(const struct scene *scene, CUgraph graph) {
    struct nodes nodes = {.count = MOST}, roots = {.count = MOST};
    CHECK(cuGraphGetNodes(graph, nodes.list, &nodes.count));
    CHECK(cuGraphGetRootNodes(graph, roots.list, &roots.count));
    SAY(nodes.count);
    SAY(set_of(&nodes, &roots));
    for (size_t i = 0; i < nodes.count; i++) {
        describe_work(scene, nodes.list[i]);
        describe_neighbours(&nodes, nodes.list[i]);
    }
    describe_edges(&nodes, graph);
}
