/* What every graph scenario works on, and short forms of the calls that they share. */
#pragma once

#include "../harness/gpu.h"

#define SIZE (64 * KIB)
#define WORDS (SIZE / sizeof(uint32_t))

struct scene {
    CUcontext context;
    CUmodule module;
    CUfunction mix, fill;
    CUstream stream, side;
    CUdeviceptr a, b, global;
    uint32_t *pinned;
    CUevent events[2];
    CUgraph graph, other_graph;
    CUgraphExec exec, other_exec;
    CUgraphNode nodes[8];
    uint32_t turn; /* 1 in the first step */
};

/* A step runs what the last one left before it changes anything, so a change has to outlast the
 * suspend between them. */
struct scenario {
    const char *name;
    void (*build)(struct scene *);
    void (*step)(struct scene *);
};

extern const struct scenario captured_scenarios[], built_scenarios[], updated_scenarios[],
    obstacle_scenarios[];

/* These parameters last only as long as the caller's block, so the library has to copy them. */
#define KERNEL_OVER(function, buffer, seed)                                                        \
    (&(CUDA_KERNEL_NODE_PARAMS){                                                                   \
        .func = function,                                                                          \
        .gridDimX = 4,                                                                             \
        .gridDimY = 1,                                                                             \
        .gridDimZ = 1,                                                                             \
        .blockDimX = 64,                                                                           \
        .blockDimY = 1,                                                                            \
        .blockDimZ = 1,                                                                            \
        .kernelParams = ARGUMENTS(&(CUdeviceptr){buffer}, &(uint64_t){WORDS}, &(uint32_t){seed})})

#define COPY(to, from, size)                                                                       \
    (&(CUDA_MEMCPY3D){.srcMemoryType = CU_MEMORYTYPE_DEVICE,                                       \
                      .srcDevice = from,                                                           \
                      .dstMemoryType = CU_MEMORYTYPE_DEVICE,                                       \
                      .dstDevice = to,                                                             \
                      .WidthInBytes = size,                                                        \
                      .Height = 1,                                                                 \
                      .Depth = 1})

#define MEMSET(to, word, count)                                                                    \
    (&(CUDA_MEMSET_NODE_PARAMS){                                                                   \
        .dst = to, .value = word, .elementSize = 4, .width = count, .height = 1})

#define STIR(word) (&(CUDA_HOST_NODE_PARAMS){.fn = stir, .userData = word})

/* A host function that changes a word. */
void stir(void *word);

void scene_open(struct scene *scene, CUcontext context, CUmodule module);

CUgraph new_graph(void);
CUgraphExec instantiate(CUgraph graph);

/* `after` may be NULL. */
CUgraphNode add_mix(const struct scene *scene, CUgraph graph, CUgraphNode after, CUdeviceptr buffer,
                    uint32_t seed);

/* A graph that mixes `a` twice. */
CUgraph new_pair(const struct scene *scene, uint32_t seed);

CUgraphNode node_at(CUgraph graph, size_t index);
CUgraph embedded_in(CUgraphNode node);

void begin_capture(const struct scene *scene);
CUgraph end_capture(const struct scene *scene);

/* Ends the capture, and makes it the scene's graph and exec. */
void keep_capture(struct scene *scene);

void launch_with(const struct scene *scene, CUdeviceptr buffer, CUlaunchAttribute attribute);

/* These launch on the scene's stream, wait, and report its memory. */
void run(struct scene *scene);
void run_exec(const struct scene *scene, CUgraphExec exec);
void run_graph(const struct scene *scene, CUgraph graph);

/* Reports the answer to every query, in terms that do not differ between runs. */
void describe(const struct scene *scene, CUgraph graph);

/* Runs the exec, and describes and runs the graph. */
void run_both(struct scene *scene);
