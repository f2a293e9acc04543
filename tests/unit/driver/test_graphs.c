#include <stdatomic.h>

#include "tests/programs/kernels.h"
#include "tests/unit/driver/fixture.h"

static CUgraph new_graph(void) {
    CUgraph graph;
    OK(cuGraphCreate(&graph, 0));
    return graph;
}

static CUDA_MEMSET_NODE_PARAMS setting(CUdeviceptr word, uint32_t value) {
    return (CUDA_MEMSET_NODE_PARAMS){word, 0, value, sizeof value, 1, 1};
}

static CUgraphNode add_set(CUgraph graph, CUgraphNode after, CUdeviceptr word, uint32_t value) {
    CUgraphNode node;
    CUDA_MEMSET_NODE_PARAMS params = setting(word, value);
    OK(cuGraphAddMemsetNode(&node, graph, &after, after != NULL, &params, context));
    return node;
}

static CUgraphExec instantiate(CUgraph graph) {
    CUgraphExec exec;
    OK(cuGraphInstantiate(&exec, graph, 0));
    return exec;
}

static uint32_t word_after(CUgraphExec exec, CUdeviceptr word) {
    OK(cuGraphLaunch(exec, NULL));
    return word_at(word);
}

Test(graphs, edges_decide_the_order_and_a_cycle_is_refused, .init = start) {
    CUdeviceptr word = allocate(4);
    CUgraph graph = new_graph();
    CUgraphNode first = add_set(graph, NULL, word, 1), second = add_set(graph, NULL, word, 2);
    cr_assert_eq(word_after(instantiate(graph), word), 1);
    OK(cuGraphAddDependencies(graph, &first, &second, NULL, 1));
    FAILS(INVALID_VALUE, cuGraphAddDependencies(graph, &first, &second, NULL, 1));
    cr_assert_eq(word_after(instantiate(graph), word), 2);

    OK(cuGraphAddDependencies(graph, &second, &first, NULL, 1));
    CUDA_GRAPH_INSTANTIATE_PARAMS params = {0};
    FAILS(INVALID_VALUE, cuGraphInstantiateWithParams(&(CUgraphExec){0}, graph, &params));
    cr_assert_eq(params.result_out, CUDA_GRAPH_INSTANTIATE_INVALID_STRUCTURE);
    OK(cuGraphDestroyNode(second));
    cr_assert_eq(word_after(instantiate(graph), word), 1);

    OK(cuMemFree(word));
    CUDA_MEMSET_NODE_PARAMS unmapped = setting(word, 1);
    FAILS(INVALID_VALUE, cuGraphAddMemsetNode(&second, graph, NULL, 0, &unmapped, context));
}

Test(graphs, a_capture_forks_and_must_join, .init = start) {
    CUstream origin = new_stream(0), side = new_stream(0);
    CUdeviceptr words = allocate(8);
    CUevent event;
    CUgraph graph;
    OK(cuEventCreate(&event, 0));
    for (int joins = 0; joins < 2; joins++) {
        OK(cuStreamBeginCapture(origin, CU_STREAM_CAPTURE_MODE_GLOBAL));
        OK(cuMemsetD32Async(words, 5, 1, origin));
        OK(cuEventRecord(event, origin));
        OK(cuStreamWaitEvent(side, event, 0));
        OK(cuMemcpyDtoDAsync(words + 4, words, 4, side));
        OK(launch("nop", origin, NULL));
        OK(cuEventRecord(event, side));
        if (joins)
            OK(cuStreamWaitEvent(origin, event, 0));
        OK(cuEventRecordWithFlags(event, origin, CU_EVENT_RECORD_EXTERNAL));
        EXPECT(joins ? CUDA_SUCCESS : CUDA_ERROR_STREAM_CAPTURE_UNJOINED,
               cuStreamEndCapture(origin, &graph));
    }
    size_t count;
    OK(cuGraphGetEdges(graph, NULL, NULL, NULL, &count));
    cr_assert_eq(count, 4);
    CUgraphExec exec = instantiate(graph);
    volatile int *flag = hold(origin);
    OK(cuGraphLaunch(exec, origin));
    FAILS(NOT_READY, cuEventQuery(event));
    *flag = 1;
    cr_assert_eq(word_at(words + 4), 5);

    OK(cuStreamBeginCapture(origin, CU_STREAM_CAPTURE_MODE_GLOBAL));
    FAILS(STREAM_CAPTURE_UNSUPPORTED, cuGraphLaunch(exec, origin));
}

Test(graphs, a_kernel_node_keeps_its_arguments_attributes_and_edge_data, .init = start) {
    CUlibrary library;
    CUkernel kernel;
    CUfunction function;
    OK(cuLibraryLoadFromFile(&library, "kernels.cubin", NULL, NULL, 0, NULL, NULL, 0));
    OK(cuLibraryGetKernel(&kernel, library, "fill"));
    OK(cuKernelGetFunction(&function, kernel));
    struct {
        CUdeviceptr data;
        uint64_t count;
        uint32_t seed;
    } packed = {allocate(4), 1, 7};
    size_t size = sizeof packed;
    CUlaunchAttribute attributes[] = {{.id = CU_LAUNCH_ATTRIBUTE_PRIORITY, .value.priority = -2},
                                      {.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                                       .value.programmaticStreamSerializationAllowed = 1}};
    CUlaunchConfig shape = {1, 1, 1, 1, 1, 1, 0, new_stream(0), attributes, 2};
    void *values[] = {&packed.data, &packed.count, &packed.seed};
    void *extra[] = {CU_LAUNCH_PARAM_BUFFER_POINTER, &packed, CU_LAUNCH_PARAM_BUFFER_SIZE, &size,
                     CU_LAUNCH_PARAM_END};
    CUgraph captured, graph;
    OK(cuStreamBeginCapture(shape.hStream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    OK(cuLaunchKernelEx(&shape, (CUfunction)kernel, values, NULL));
    packed.seed = 8;
    OK(cuLaunchKernelEx(&shape, function, NULL, extra));
    OK(cuStreamEndCapture(shape.hStream, &captured));
    OK(cuGraphClone(&graph, captured));
    OK(cuGraphDestroy(captured));

    CUgraphNode from, to;
    CUgraphEdgeData data;
    FAILS(LOSSY_QUERY, cuGraphGetEdges(graph, &from, &to, NULL, &(size_t){1}));
    OK(cuGraphGetEdges(graph, &from, &to, &data, &(size_t){1}));
    cr_assert_eq(data.type, CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC);
    CUkernelNodeAttrValue value;
    OK(cuGraphKernelNodeGetAttribute(to, CU_LAUNCH_ATTRIBUTE_PRIORITY, &value));
    cr_assert_eq(value.priority, -2);
    FAILS(INVALID_VALUE, cuGraphKernelNodeGetAttribute(to, attributes[1].id, &value));

    CUDA_KERNEL_NODE_PARAMS params;
    OK(cuGraphKernelNodeGetParams(from, &params));
    cr_assert(params.func == function && params.kern == kernel && params.ctx == context);
    cr_assert_eq(*(uint32_t *)params.kernelParams[2], 7);
    OK(cuGraphKernelNodeGetParams(to, &params));
    cr_assert(!params.kernelParams && *(size_t *)params.extra[3] == size);
    OK(cuGraphKernelNodeSetParams(to, &params));
    cr_assert_eq(word_after(instantiate(graph), packed.data), filled_word(0, 8));
}

Test(graphs, an_update_keeps_nodes_disabled_and_needs_the_same_shape, .init = start) {
    CUdeviceptr word = allocate(4);
    CUgraph graph = new_graph(), other = new_graph();
    CUgraphNode last = add_set(graph, add_set(graph, NULL, word, 1), word, 2);
    CUgraphNode other_last = add_set(other, add_set(other, NULL, word, 3), word, 4);
    CUgraphExec exec = instantiate(graph);
    CUgraphExecUpdateResultInfo info;
    OK(cuGraphNodeSetEnabled(exec, last, 0));
    OK(cuGraphExecUpdate(exec, other, &info));
    cr_assert_eq(word_after(exec, word), 3);

    CUDA_MEMSET_NODE_PARAMS params = setting(word, 5);
    FAILS(INVALID_VALUE, cuGraphExecMemsetNodeSetParams(exec, other_last, &params, context));
    OK(cuGraphExecMemsetNodeSetParams(exec, last, &params, context));
    OK(cuGraphNodeSetEnabled(exec, last, 1));
    cr_assert_eq(word_after(exec, word), 5);

    add_set(other, NULL, word, 6);
    FAILS(GRAPH_EXEC_UPDATE_FAILURE, cuGraphExecUpdate(exec, other, &info));
    cr_assert_eq(info.result, CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED);
}

Test(graphs, a_child_is_a_clone_that_its_node_owns, .init = start) {
    CUdeviceptr word = allocate(4);
    CUgraph child = new_graph(), parent = new_graph(), embedded;
    CUgraphNode inner = add_set(child, NULL, word, 1), node, copy;
    OK(cuGraphAddChildGraphNode(&node, parent, NULL, 0, child));
    OK(cuGraphChildGraphNodeGetGraph(node, &embedded));
    FAILS(INVALID_VALUE, cuGraphDestroy(embedded));
    OK(cuGraphNodeFindInClone(&copy, inner, embedded));
    CUDA_MEMSET_NODE_PARAMS params = setting(word, 2);
    OK(cuGraphMemsetNodeSetParams(copy, &params));
    CUgraphExec exec = instantiate(parent);
    cr_assert_eq(word_after(exec, word), 2);
    OK(cuGraphExecChildGraphNodeSetParams(exec, node, child));
    cr_assert_eq(word_after(exec, word), 1);

    OK(cuDevicePrimaryCtxReset(0));
    FAILS(INVALID_HANDLE, cuGraphNodeGetType(copy, &(CUgraphNodeType){0}));
    FAILS(INVALID_HANDLE, cuGraphDestroy(parent));
}

Test(graphs, a_batch_node_waits_and_writes, .init = start) {
    CUdeviceptr words = allocate(8);
    CUstream waiting = new_stream(0), writing = new_stream(0);
    CUgraph graph = new_graph();
    OK(cuMemsetD32(words, 0, 2));
    OK(cuStreamBeginCaptureToGraph(waiting, graph, NULL, NULL, 0, CU_STREAM_CAPTURE_MODE_GLOBAL));
    OK(cuStreamWaitValue32(waiting, words, 3, CU_STREAM_WAIT_VALUE_GEQ));
    OK(cuStreamWriteValue32(waiting, words + 4, 9, 0));
    OK(cuStreamEndCapture(waiting, &graph));
    OK(cuGraphLaunch(instantiate(graph), waiting));
    FAILS(NOT_READY, cuStreamQuery(waiting));
    OK(cuStreamWriteValue32(writing, words, 4, 0));
    cr_assert_eq(word_at(words + 4), 9);
}

static atomic_bool is_destroyed;

static void note_destruction(void *creator) {
    is_destroyed = !pthread_equal(*(pthread_t *)creator, pthread_self());
}

Test(graphs, a_user_object_lives_until_the_last_launch_is_done, .init = start, .timeout = 20) {
    pthread_t self = pthread_self();
    CUuserObject object;
    OK(cuUserObjectCreate(&object, &self, note_destruction, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC));
    OK(cuDevicePrimaryCtxReset(0));
    start();
    CUgraph graph = new_graph();
    OK(cuGraphRetainUserObject(graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE));
    CUgraphExec exec = instantiate(graph);
    OK(cuGraphDestroy(graph));
    volatile int *flag = hold(NULL);
    OK(cuGraphLaunch(exec, NULL));
    OK(cuGraphExecDestroy(exec));
    OK(cuUserObjectRetain(object, 1));
    OK(cuUserObjectRelease(object, 1));
    cr_assert(!is_destroyed);
    *flag = 1;
    while (!is_destroyed)
        sleep_ns(NS_PER_MS);
    FAILS(INVALID_HANDLE, cuUserObjectRetain(object, 1));
}
