/* The attributes of kernel nodes. They are kept, and change nothing about how a kernel runs. */
#include "tests/driver/graph.h"
#include "tests/driver/stream.h"

#define ATTRIBUTE(name) CU_LAUNCH_ATTRIBUTE_##name
#define SIZE_OF(member) sizeof(((CUlaunchAttributeValue *)NULL)->member)

#define FIND_KERNEL_NODE(variable, handle)                                                         \
    FIND_NODE(variable, handle);                                                                   \
    REQUIRE((variable)->operation.params.type == NODE_TYPE(KERNEL), INVALID_VALUE)

/* 0 for one that nodes do not have. */
static size_t attribute_size(CUlaunchAttributeID id) {
    static const size_t sizes[ATTRIBUTE(MAX)] = {
        [ATTRIBUTE(ACCESS_POLICY_WINDOW)] = SIZE_OF(accessPolicyWindow),
        [ATTRIBUTE(COOPERATIVE)] = SIZE_OF(cooperative),
        [ATTRIBUTE(CLUSTER_DIMENSION)] = SIZE_OF(clusterDim),
        [ATTRIBUTE(CLUSTER_SCHEDULING_POLICY_PREFERENCE)] =
            SIZE_OF(clusterSchedulingPolicyPreference),
        [ATTRIBUTE(PRIORITY)] = SIZE_OF(priority),
        [ATTRIBUTE(MEM_SYNC_DOMAIN_MAP)] = SIZE_OF(memSyncDomainMap),
        [ATTRIBUTE(MEM_SYNC_DOMAIN)] = SIZE_OF(memSyncDomain),
        [ATTRIBUTE(PREFERRED_CLUSTER_DIMENSION)] = SIZE_OF(preferredClusterDim),
        [ATTRIBUTE(DEVICE_UPDATABLE_KERNEL_NODE)] =
            SIZE_OF(deviceUpdatableKernelNode.deviceUpdatable),
        [ATTRIBUTE(PREFERRED_SHARED_MEMORY_CARVEOUT)] = SIZE_OF(sharedMemCarveout),
        [ATTRIBUTE(NVLINK_UTIL_CENTRIC_SCHEDULING)] = SIZE_OF(nvlinkUtilCentricScheduling),
#if CUDA_VERSION >= 13050
        [ATTRIBUTE(PORTABLE_CLUSTER_SIZE_MODE)] = SIZE_OF(portableClusterSizeMode),
        [ATTRIBUTE(SHARED_MEMORY_MODE)] = SIZE_OF(sharedMemoryMode),
#endif
    };
    return id < ATTRIBUTE(MAX) ? sizes[id] : 0;
}

static void store(struct graph_node *node, CUlaunchAttributeID id,
                  const CUlaunchAttributeValue *value) {
    if (attribute_size(id))
        memcpy(&node->attributes[id], value, attribute_size(id));
}

static void overlap_with_earlier_kernels(const struct graph_node *node) {
    for (struct edge *edge = node->in; edge; edge = edge->next_in)
        if (edge->from->operation.params.type == NODE_TYPE(KERNEL))
            edge->data = (CUgraphEdgeData){.from_port = CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC,
                                           .type = CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC};
}

void kernel_node_inherit(struct graph_node *node, const struct stream *stream,
                         const CUlaunchConfig *shape) {
    for (CUlaunchAttributeID id = 0; id < COUNT_OF(stream->attributes); id++)
        store(node, id, &stream->attributes[id]);
    for (unsigned i = 0; i < shape->numAttrs; i++) {
        const CUlaunchAttribute *attribute = &shape->attrs[i];
        store(node, attribute->id, &attribute->value);
        if (attribute->id == ATTRIBUTE(PROGRAMMATIC_STREAM_SERIALIZATION) &&
            attribute->value.programmaticStreamSerializationAllowed)
            overlap_with_earlier_kernels(node);
    }
}

CUresult cuGraphKernelNodeGetAttribute(CUgraphNode handle, CUkernelNodeAttrID id,
                                       CUkernelNodeAttrValue *ret_value) {
    ENTER();
    FIND_KERNEL_NODE(node, handle);
    REQUIRE(ret_value && attribute_size(id), INVALID_VALUE);
    memcpy(ret_value, &node->attributes[id], attribute_size(id));
    return CUDA_SUCCESS;
}

CUresult cuGraphKernelNodeSetAttribute(CUgraphNode handle, CUkernelNodeAttrID id,
                                       const CUkernelNodeAttrValue *value) {
    ENTER();
    FIND_KERNEL_NODE(node, handle);
    REQUIRE(value && attribute_size(id), INVALID_VALUE);
    store(node, id, value);
    return CUDA_SUCCESS;
}

CUresult cuGraphKernelNodeCopyAttributes(CUgraphNode to_handle, CUgraphNode from_handle) {
    ENTER();
    FIND_KERNEL_NODE(to, to_handle);
    FIND_KERNEL_NODE(from, from_handle);
    REQUIRE(to->operation.params.kernel.ctx == from->operation.params.kernel.ctx, INVALID_VALUE);
    memmove(to->attributes, from->attributes, sizeof to->attributes);
    return CUDA_SUCCESS;
}
