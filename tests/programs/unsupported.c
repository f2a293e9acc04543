/* The workload, beside one thing that some engine or driver cannot carry. A command makes the
 * thing, `use` reports on it, and `release` ends it. */
#include "harness/workload.h"

#define SIZE (2 * MIB)

static CUdeviceptr memory;
static CUarray array;
static CUmipmappedArray mipmap;
static CUtexObject texture;
static CUsurfObject surface;
static CUlinkState linker;
static CUexternalMemory external;
static CUmemoryPool exportable;
static CUgraphExec graph;
static void (*release_held)(void);

static void hold_memory(void (*release_memory)(void)) {
    CHECK(cuMemsetD32(memory, 0xfeed, SIZE / sizeof(uint32_t)));
    release_held = release_memory;
}

static void free_memory(void) {
    CHECK(cuMemFree(memory));
}

static void managed(void) {
    CHECK(cuMemAllocManaged(&memory, SIZE, CU_MEM_ATTACH_GLOBAL));
    hold_memory(free_memory);
}

static void pool(void) {
    CHECK(cuMemAllocAsync(&memory, SIZE, NULL));
    hold_memory(free_memory);
}

static void destroy_pool(void) {
    CHECK(cuMemPoolDestroy(exportable));
}

/* It is the driver's under GPUSNAP_DRIVER_EXPORTS. */
static void exportable_pool(void) {
    CHECK(cuMemPoolCreate(&exportable,
                          &(CUmemPoolProps){.allocType = CU_MEM_ALLOCATION_TYPE_PINNED,
                                            .handleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
                                            .location.type = CU_MEM_LOCATION_TYPE_DEVICE}));
    release_held = destroy_pool;
}

static void free_pool_block(void) {
    CHECK(cuMemFreeAsync(memory, NULL));
    release_held = destroy_pool;
}

static void exportable_block(void) {
    exportable_pool();
    CHECK(cuMemAllocFromPoolAsync(&memory, SIZE, exportable, NULL));
    hold_memory(free_pool_block);
}

static void pinned(void) {
    void *block;
    CHECK(cuMemAllocHost(&block, next_number()));
}

static void destroy_array(void) {
    CHECK(cuArrayDestroy(array));
}

static void make_array(void) {
    const CUDA_ARRAY_DESCRIPTOR shape = {
        .Width = 64, .Height = 64, .Format = CU_AD_FORMAT_FLOAT, .NumChannels = 1};
    CHECK(cuArrayCreate(&array, &shape));
    release_held = destroy_array;
}

static void destroy_mipmap(void) {
    CHECK(cuMipmappedArrayDestroy(mipmap));
}

static void make_mipmap(void) {
    CHECK(cuMipmappedArrayCreate(
        &mipmap, &(CUDA_ARRAY3D_DESCRIPTOR){64, 64, 0, CU_AD_FORMAT_FLOAT, 1, 0}, 2));
    release_held = destroy_mipmap;
}

static void destroy_texture(void) {
    CHECK(cuTexObjectDestroy(texture));
}

/* Only the simulated driver takes this and the other empty descriptions. */
static void make_texture(void) {
    CHECK(cuTexObjectCreate(&texture, &(CUDA_RESOURCE_DESC){0}, &(CUDA_TEXTURE_DESC){0}, NULL));
    release_held = destroy_texture;
}

static void destroy_surface(void) {
    CHECK(cuSurfObjectDestroy(surface));
}

static void make_surface(void) {
    CHECK(cuSurfObjectCreate(&surface, &(CUDA_RESOURCE_DESC){0}));
    release_held = destroy_surface;
}

static void destroy_linker(void) {
    CHECK(cuLinkDestroy(linker));
}

static void make_linker(void) {
    CHECK(cuLinkCreate(0, NULL, NULL, &linker));
    release_held = destroy_linker;
}

static void destroy_external(void) {
    CHECK(cuDestroyExternalMemory(external));
}

static void external_memory(void) {
    CHECK(cuImportExternalMemory(&external, &(CUDA_EXTERNAL_MEMORY_HANDLE_DESC){0}));
    release_held = destroy_external;
}

static void external_semaphore(void) {
    CUexternalSemaphore semaphore;
    CHECK(cuImportExternalSemaphore(&semaphore, &(CUDA_EXTERNAL_SEMAPHORE_HANDLE_DESC){0}));
}

static void allocating_graph(void) {
    CUstream stream = new_stream();
    CUgraph captured;
    CUdeviceptr block;
    CHECK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    CHECK(cuMemAllocAsync(&block, SIZE, stream));
    CHECK(cuStreamEndCapture(stream, &captured));
}

static void destroy_graph(void) {
    CHECK(cuGraphExecDestroy(graph));
}

static void make_graph(void) {
    CUfunction mix = function_of(load_kernels(), "mix");
    CUstream stream = new_stream();
    CUgraph captured;
    memory = allocate(SIZE);
    hold_memory(destroy_graph);
    CHECK(cuCtxSynchronize());
    CHECK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    launch_over(mix, stream, memory, SIZE, 1);
    CHECK(cuStreamEndCapture(stream, &captured));
    CHECK(cuGraphInstantiate(&graph, captured, 0));
    CHECK(cuGraphDestroy(captured));
}

static void device_heap(void) {
    CUmodule module;
    CUdeviceptr out = allocate(sizeof(void *));
    CHECK(cuModuleLoad(&module, image_path("heap.fatbin")));
    launch(function_of(module, "use_heap"), NULL, ARGUMENTS(&out));
    CHECK(cuCtxSynchronize());
}

static void newer_entry_point(void) {
    CUresult (*future_feature)(int *);
    int answer = 0;
    CHECK(cuGetProcAddress("cuFutureFeature", (void **)&future_feature, 13000, 0, NULL));
    EXPECT(future_feature);
    CHECK(future_feature(&answer));
    report(answer, "answer");
}

static void second_gpu(void) {
    CUcontext context;
    CHECK(cuCtxCreate(&context, NULL, 0, 1));
    allocate(SIZE);
    CHECK(cuCtxPopCurrent(&context));
}

static void idle_second_gpu(void) {
    CUcontext idle;
    CHECK(cuDevicePrimaryCtxRetain(&idle, 1));
}

static void use(void) {
    if (graph)
        CHECK(cuGraphLaunch(graph, NULL));
    if (memory)
        report(digest_device(memory, SIZE), "digest");
}

static void release(void) {
    release_held();
}

int main(void) {
    workload_open();
    return serve(
        COMMANDS({"managed", managed}, {"pool", pool}, {"idle_second_gpu", idle_second_gpu},
                 {"array", make_array}, {"graph", make_graph}, {"device_heap", device_heap},
                 {"newer_entry_point", newer_entry_point}, {"second_gpu", second_gpu},
                 {"exportable_pool", exportable_pool}, {"exportable_block", exportable_block},
                 {"pinned", pinned}, {"mipmap", make_mipmap}, {"texture", make_texture},
                 {"surface", make_surface}, {"linker", make_linker},
                 {"external_memory", external_memory}, {"external_semaphore", external_semaphore},
                 {"allocating_graph", allocating_graph}, {"use", use}, {"release", release}),
        workload_commands);
}
