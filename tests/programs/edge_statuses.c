/* Calls that the driver turns down, or only just accepts. */
#include "harness/gpu.h"

static CUdeviceptr address;
static void *host;

static void open_context(void) {
    open_gpu();
}

static void init(void) {
    REPORT_STATUS(cuInit(1));
    REPORT_STATUS(cuInit(0));
}

static void allocate_both(void) {
    CUstream stream;
    REPORT_STATUS(cuMemAlloc(&address, 8));
    REPORT_STATUS(cuMemAlloc(&address, 0));
    REPORT_STATUS(cuMemFree(0));
    REPORT_STATUS(cuMemAllocHost(&host, 8));
    REPORT_STATUS(cuStreamCreate(&stream, 0));
}

static void null_outputs(void) {
    CUmodule module = load_kernels();
    REPORT_STATUS(cuMemAlloc(NULL, 8));
    REPORT_STATUS(cuMemAllocPitch(NULL, NULL, 8, 8, 4));
    REPORT_STATUS(cuMemAllocHost(NULL, 8));
    REPORT_STATUS(cuMemHostAlloc(NULL, 8, 0));
    REPORT_STATUS(cuMemGetAddressRange(NULL, NULL, allocate(8)));
    REPORT_STATUS(cuStreamCreate(NULL, 0));
    REPORT_STATUS(cuEventCreate(NULL, 0));
    REPORT_STATUS(cuModuleLoad(NULL, image_path("kernels.fatbin")));
    REPORT_STATUS(cuModuleGetFunction(NULL, module, "nop"));
    REPORT_STATUS(cuModuleGetGlobal(NULL, NULL, module, "counter"));
    REPORT_STATUS(cuCtxGetCurrent(NULL));
}

static void bad_sizes(void) {
    size_t pitch;
    REPORT_STATUS(cuMemAlloc(&address, 0));
    REPORT_STATUS(cuMemAlloc(&address, 1ULL << 46));
    REPORT_STATUS(cuMemAlloc(&address, SIZE_MAX));
    REPORT_STATUS(cuMemAllocPitch(&address, &pitch, 8, 8, 3));
    REPORT_STATUS(cuMemAllocHost(&host, 0));
    REPORT_STATUS(cuMemHostAlloc(&host, 8, 64));
}

static void bad_frees(void) {
    address = allocate(100);
    REPORT_STATUS(cuMemFree(address + 8));
    REPORT_STATUS(cuMemFreeHost((void *)address));
    REPORT_STATUS(cuMemFree(address));
    REPORT_STATUS(cuMemFree(address));
    CHECK(cuMemAllocHost(&host, 100));
    REPORT_STATUS(cuMemFree((CUdeviceptr)host));
    REPORT_STATUS(cuMemHostRegister(host, 100, 0));
    REPORT_STATUS(cuMemFreeHost(host));
    REPORT_STATUS(cuMemFreeHost(NULL));
    REPORT_STATUS(cuMemFreeHost((void *)&host));
}

static void bad_code(void) {
    CUmodule module;
    CUfunction function;
    REPORT_STATUS(cuModuleLoad(&module, image_path("absent.cubin")));
    REPORT_STATUS(cuModuleLoadData(&module, "this text is not an image of any kind"));
    module = load_kernels();
    REPORT_STATUS(cuModuleGetFunction(&function, module, "absent"));
    REPORT_STATUS(cuModuleGetGlobal(&address, NULL, module, "absent"));
}

static void overruns(void) {
    char bytes[128] = {0};
    CUdeviceptr neighbour = allocate(100);
    address = allocate(100);
    REPORT_STATUS(cuMemsetD8(address, 0, 101));
    REPORT_STATUS(cuMemcpyDtoH(bytes, address, 101));
    REPORT_STATUS(cuMemcpyHtoD(address, bytes, 101));
    REPORT_STATUS(cuMemcpyDtoD(address, neighbour, 101));
    CHECK(cuMemFree(address));
    REPORT_STATUS(cuMemcpyDtoH(bytes, address, 8));
}

static void reset(void) {
    address = allocate(100);
    CHECK(cuDevicePrimaryCtxReset(0));
    CUdeviceptr other;
    REPORT_STATUS(cuMemAlloc(&other, 8));
    open_gpu();
    REPORT_STATUS(cuMemGetAddressRange(&other, NULL, address));
}

int main(void) {
    return serve(COMMANDS({"init", init}, {"open", open_context}, {"allocate", allocate_both},
                          {"null_outputs", null_outputs}, {"bad_sizes", bad_sizes},
                          {"bad_frees", bad_frees}, {"bad_code", bad_code}, {"overruns", overruns},
                          {"reset", reset}),
                 NULL);
}
