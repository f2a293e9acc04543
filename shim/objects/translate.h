/* Translates a call's arguments. Inward is from the values that the program holds to those that
 * the driver knows; outward is back. Plain handles are in objects/object.h, and plain addresses in
 * code/global_aliases.h. */
#pragma once

#include "shim/core/call_scratch.h"
#include "shim/objects/code/global_aliases.h"
#include "shim/objects/object.h"

/* The next three replace the old addresses of globals. `extra` may be NULL. */
void inward_parameters(struct scratch *scratch, CUfunction function, void ***parameters,
                       void ***extra);
const void *inward_upload(struct scratch *scratch, CUdeviceptr to, const void *bytes, size_t size,
                          CUstream stream);
void *inward_addresses(struct scratch *scratch, void *bytes, size_t size);

CUgraphNode *inward_nodes(struct scratch *scratch, const CUgraphNode *nodes, size_t count);
void outward_nodes(CUgraphNode *nodes, size_t count);

/* Where a node's parameters name its context. NULL if those of its type do not. */
CUcontext *node_context(CUgraphNodeParams *value);

/* Those of a conditional node: all that the driver fills in with handles when it adds a node. */
void outward_bodies(CUgraphNodeParams *value);

/* inward_parameters() and inward() in one. It also counts the launch, and notices a function that
 * came by a route we do not see. */
CUfunction inward_launch(struct scratch *scratch, CUfunction function, void ***parameters,
                         void ***extra);

#define INWARD_IN_PLACE(scratch, type, pointer)                                                    \
    if ((pointer) && objects_translated)                                                           \
    inward_##type(scratch, pointer)

#define INWARD_COPY(scratch, type, pointer)                                                        \
    do {                                                                                           \
        type *copy =                                                                               \
            (pointer) && objects_translated ? scratch_copy(scratch, pointer, sizeof *copy) : NULL; \
        if (copy) {                                                                                \
            inward_##type(scratch, copy);                                                          \
            (pointer) = copy;                                                                      \
        }                                                                                          \
    } while (0)

#define DECLARE_INWARD(type) void inward_##type(struct scratch *scratch, type *value)
DECLARE_INWARD(CUlaunchConfig);
DECLARE_INWARD(CUgraphNodeParams);
DECLARE_INWARD(CUDA_KERNEL_NODE_PARAMS);
DECLARE_INWARD(CUDA_KERNEL_NODE_PARAMS_v1);
DECLARE_INWARD(CUDA_BATCH_MEM_OP_NODE_PARAMS);
DECLARE_INWARD(CUDA_GRAPH_INSTANTIATE_PARAMS);
DECLARE_INWARD(CUDA_MEMSET_NODE_PARAMS);
DECLARE_INWARD(CUDA_MEMCPY2D);
DECLARE_INWARD(CUDA_MEMCPY3D);
DECLARE_INWARD(CUDA_MEMCPY3D_PEER);

void outward_CUgraphNodeParams(CUgraphNodeParams *value);
void outward_CUDA_GRAPH_INSTANTIATE_PARAMS(CUDA_GRAPH_INSTANTIATE_PARAMS *value);
void outward_CUgraphExecUpdateResultInfo(CUgraphExecUpdateResultInfo *value);
void outward_CUDA_KERNEL_NODE_PARAMS(CUDA_KERNEL_NODE_PARAMS *value);
void outward_CUDA_KERNEL_NODE_PARAMS_v1(CUDA_KERNEL_NODE_PARAMS_v1 *value);
void outward_CUDA_BATCH_MEM_OP_NODE_PARAMS(CUDA_BATCH_MEM_OP_NODE_PARAMS *value);
