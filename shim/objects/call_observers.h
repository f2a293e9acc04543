/* A forwarded call that succeeds goes on to note_NAME, if that is declared here. It gets those of
 * the program's arguments that it names, untranslated. NAME_v2 and later versions share the note
 * of NAME, unless they have their own. */
#pragma once

#include "common/gpu/driver.h"

/* graphs/graph.c */
void note_cuGraphCreate(CUgraph *phGraph);
void note_cuGraphClone(CUgraph *phGraphClone, CUgraph originalGraph);
void note_cuGraphAddChildGraphNode(CUgraph hGraph, CUgraph childGraph);
void note_cuGraphAddNode(CUgraph hGraph, CUgraphNodeParams *nodeParams);
void note_cuGraphNodeSetParams(CUgraphNodeParams *nodeParams);
void note_cuGraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned int count);
void note_cuGraphReleaseUserObject(CUgraph graph, CUuserObject object, unsigned int count);

/* graphs/exec.c */
void note_cuGraphInstantiate(CUgraphExec *phGraphExec, CUgraph hGraph);
void note_cuGraphInstantiateWithFlags(CUgraphExec *phGraphExec, CUgraph hGraph,
                                      unsigned long long flags);
void note_cuGraphInstantiateWithParams(CUgraphExec *phGraphExec, CUgraph hGraph,
                                       CUDA_GRAPH_INSTANTIATE_PARAMS *instantiateParams);
void note_cuGraphExecUpdate(CUgraphExec hGraphExec, CUgraph hGraph);
void note_cuGraphExecNodeSetParams(CUgraphExec hGraphExec, CUgraphNode hNode,
                                   CUgraphNodeParams *nodeParams);
void note_cuGraphNodeSetEnabled(CUgraphExec hGraphExec, CUgraphNode hNode, unsigned int isEnabled);

/* graphs/exec_setters.c */
void note_cuGraphExecKernelNodeSetParams(CUgraphExec hGraphExec, CUgraphNode hNode,
                                         const CUDA_KERNEL_NODE_PARAMS_v1 *nodeParams);
void note_cuGraphExecKernelNodeSetParams_v2(CUgraphExec hGraphExec, CUgraphNode hNode,
                                            const CUDA_KERNEL_NODE_PARAMS *nodeParams);
void note_cuGraphExecMemcpyNodeSetParams(CUgraphExec hGraphExec, CUgraphNode hNode,
                                         const CUDA_MEMCPY3D *copyParams, CUcontext ctx);
void note_cuGraphExecMemsetNodeSetParams(CUgraphExec hGraphExec, CUgraphNode hNode,
                                         const CUDA_MEMSET_NODE_PARAMS *memsetParams,
                                         CUcontext ctx);
void note_cuGraphExecHostNodeSetParams(CUgraphExec hGraphExec, CUgraphNode hNode,
                                       const CUDA_HOST_NODE_PARAMS *nodeParams);
void note_cuGraphExecBatchMemOpNodeSetParams(CUgraphExec hGraphExec, CUgraphNode hNode,
                                             const CUDA_BATCH_MEM_OP_NODE_PARAMS *nodeParams);
void note_cuGraphExecChildGraphNodeSetParams(CUgraphExec hGraphExec, CUgraphNode hNode,
                                             CUgraph childGraph);
void note_cuGraphExecEventRecordNodeSetEvent(CUgraphExec hGraphExec, CUgraphNode hNode,
                                             CUevent event);
void note_cuGraphExecEventWaitNodeSetEvent(CUgraphExec hGraphExec, CUgraphNode hNode,
                                           CUevent event);

/* graphs/node_getters.c */
void note_cuGraphNodeGetParams(CUgraphNode hNode, CUgraphNodeParams *nodeParams);
void note_cuGraphKernelNodeGetParams(CUgraphNode hNode, CUDA_KERNEL_NODE_PARAMS_v1 *nodeParams);
void note_cuGraphKernelNodeGetParams_v2(CUgraphNode hNode, CUDA_KERNEL_NODE_PARAMS *nodeParams);
void note_cuGraphBatchMemOpNodeGetParams(CUgraphNode hNode,
                                         CUDA_BATCH_MEM_OP_NODE_PARAMS *nodeParams_out);
void note_cuGraphMemcpyNodeGetParams(CUDA_MEMCPY3D *nodeParams);
void note_cuGraphMemsetNodeGetParams(CUDA_MEMSET_NODE_PARAMS *nodeParams);

/* graphs/references.c */
void note_cuGraphAddKernelNode(CUgraph hGraph, const CUDA_KERNEL_NODE_PARAMS_v1 *nodeParams);
void note_cuGraphAddKernelNode_v2(CUgraph hGraph, const CUDA_KERNEL_NODE_PARAMS *nodeParams);
void note_cuGraphAddEventRecordNode(CUgraph hGraph, CUevent event);
void note_cuGraphAddEventWaitNode(CUgraph hGraph, CUevent event);
void note_cuGraphKernelNodeSetParams(const CUDA_KERNEL_NODE_PARAMS_v1 *nodeParams);
void note_cuGraphKernelNodeSetParams_v2(const CUDA_KERNEL_NODE_PARAMS *nodeParams);
void note_cuGraphEventRecordNodeSetEvent(CUevent event);
void note_cuGraphEventWaitNodeSetEvent(CUevent event);
void note_cuEventRecordWithFlags(CUevent hEvent, unsigned int flags);
void note_cuStreamWaitEvent(CUevent hEvent, unsigned int Flags);

/* memory/stream_pool.c */
void note_cuDeviceGetDefaultMemPool(CUmemoryPool *pool_out, CUdevice dev);
void note_cuDeviceGetMemPool(CUmemoryPool *pool, CUdevice dev);
void note_cuMemGetDefaultMemPool(CUmemoryPool *pool_out, CUmemLocation *location);
void note_cuMemGetMemPool(CUmemoryPool *pool, CUmemLocation *location);
void note_cuMemPoolCreate(CUmemoryPool *pool, const CUmemPoolProps *poolProps);
void note_cuCtxSynchronize(void);
void note_cuStreamSynchronize(void);
void note_cuEventSynchronize(void);
void note_cuMemPoolTrimTo(CUmemoryPool pool, size_t minBytesToKeep);
void note_cuMemPoolGetAttribute(CUmemoryPool pool, CUmemPool_attribute attr, void *value);
void note_cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute attr, void *value);

/* context/peer_access.c */
void note_cuCtxDisablePeerAccess(CUcontext peerContext);
