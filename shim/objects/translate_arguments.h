/* Translates a call's arguments. to_driver goes from the values that the program holds to those
 * that the driver knows, and to_program goes back. Plain handles are in objects/object.h, and plain
 * addresses in code/global_aliases.h. */
#pragma once

#include "shim/core/call_scratch.h"
#include "shim/objects/code/global_aliases.h"
#include "shim/objects/object.h"

/* The next three replace the old addresses of globals. `extra` may be NULL. */
void to_driver_parameters(struct scratch *scratch, CUfunction function, void ***parameters,
                          void ***extra);
const void *to_driver_upload(struct scratch *scratch, CUdeviceptr to, const void *bytes,
                             size_t size, CUstream stream);
void *to_driver_addresses(struct scratch *scratch, void *bytes, size_t size);

CUgraphNode *to_driver_nodes(struct scratch *scratch, const CUgraphNode *nodes, size_t count);
void to_program_nodes(CUgraphNode *nodes, size_t count);

/* Where a node's parameters name its context. NULL if those of its type do not. */
CUcontext *node_context(CUgraphNodeParams *value);

/* Those of a conditional node: all that the driver fills in with handles when it adds a node. */
void to_program_bodies(CUgraphNodeParams *value);

/* to_driver_parameters() and to_driver() in one. It also counts the launch, and notices a function
 * that came by a route we do not see. */
CUfunction to_driver_launch(struct scratch *scratch, CUfunction function, void ***parameters,
                            void ***extra);

#define TO_DRIVER_IN_PLACE(scratch, type, pointer)                                                 \
    if ((pointer) && objects_translated)                                                           \
    to_driver_##type(scratch, pointer)

#define TO_DRIVER_COPY(scratch, type, pointer)                                                     \
    do {                                                                                           \
        type *copy =                                                                               \
            (pointer) && objects_translated ? scratch_copy(scratch, pointer, sizeof *copy) : NULL; \
        if (copy) {                                                                                \
            to_driver_##type(scratch, copy);                                                       \
            (pointer) = copy;                                                                      \
        }                                                                                          \
    } while (0)

#define DECLARE_TO_DRIVER(type) void to_driver_##type(struct scratch *scratch, type *value)
DECLARE_TO_DRIVER(CUlaunchConfig);
DECLARE_TO_DRIVER(CUgraphNodeParams);
DECLARE_TO_DRIVER(CUDA_KERNEL_NODE_PARAMS);
DECLARE_TO_DRIVER(CUDA_KERNEL_NODE_PARAMS_v1);
DECLARE_TO_DRIVER(CUDA_BATCH_MEM_OP_NODE_PARAMS);
DECLARE_TO_DRIVER(CUDA_GRAPH_INSTANTIATE_PARAMS);
DECLARE_TO_DRIVER(CUDA_MEMSET_NODE_PARAMS);
DECLARE_TO_DRIVER(CUDA_MEMCPY2D);
DECLARE_TO_DRIVER(CUDA_MEMCPY3D);
DECLARE_TO_DRIVER(CUDA_MEMCPY3D_PEER);

void to_program_CUgraphNodeParams(CUgraphNodeParams *value);
void to_program_CUDA_GRAPH_INSTANTIATE_PARAMS(CUDA_GRAPH_INSTANTIATE_PARAMS *value);
void to_program_CUgraphExecUpdateResultInfo(CUgraphExecUpdateResultInfo *value);
void to_program_CUDA_KERNEL_NODE_PARAMS(CUDA_KERNEL_NODE_PARAMS *value);
void to_program_CUDA_KERNEL_NODE_PARAMS_v1(CUDA_KERNEL_NODE_PARAMS_v1 *value);
void to_program_CUDA_BATCH_MEM_OP_NODE_PARAMS(CUDA_BATCH_MEM_OP_NODE_PARAMS *value);
