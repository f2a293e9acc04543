/* Reaches the driver as the CUDA runtime does: dlopen, one dlsym, then cuGetProcAddress. */
#include <cuda.h>
#include <dlfcn.h>

#include "harness/dialogue.h"

#define SIZE 4096

static __typeof__(cuGetProcAddress) *get_address;
static CUcontext context;
static CUdeviceptr buffer;

static void *resolve(const char *name, int version) {
    void *address = NULL;
    EXPECT(get_address(name, &address, version, 0, NULL) == CUDA_SUCCESS && address);
    return address;
}

/* Calls the variant that `version` picks, which must have the type of `variant`. */
#define CALL(name, version, variant, ...)                                                          \
    EXPECT(((__typeof__(variant) *)resolve(name, version))(__VA_ARGS__) == CUDA_SUCCESS)

static void look_up_at(const char *name, int version, int flags) {
    CUdriverProcAddressQueryResult found = 0;
    void *address = NULL;
    Dl_info symbol = {0};
    report(get_address(name, &address, version, flags, &found), "%d %d status", version, flags);
    report(found, "%d %d found", version, flags);
    EXPECT(!address || dladdr(address, &symbol));
    report_text(symbol.dli_sname ? symbol.dli_sname : "", "%d %d symbol", version, flags);
}

static void look_up(void) {
    static const int versions[] = {2000, 3020, 12000, 13000, 99000};
    const char *name = next_word();
    for (size_t i = 0; i < COUNT_OF(versions); i++) {
        look_up_at(name, versions[i], CU_GET_PROC_ADDRESS_LEGACY_STREAM);
        look_up_at(name, versions[i], CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM);
    }
}

static void step(void) {
    CUdevice old_way = -1, new_way = -1;
    uint32_t word;
    EXPECT(((CUresult(*)(void))resolve("cuCtxSynchronize", 12000))() == CUDA_SUCCESS);
    CALL("cuCtxSynchronize", 13000, cuCtxSynchronize_v2, context);
    CALL("cuCtxGetDevice", 12000, cuCtxGetDevice, &old_way);
    CALL("cuCtxGetDevice", 13000, cuCtxGetDevice_v2, &new_way, context);
    EXPECT(old_way == 0 && new_way == 0);
    CALL("cuMemcpyDtoH", 3020, cuMemcpyDtoH, &word, buffer + SIZE - sizeof word, sizeof word);
    CALL("cuMemsetD32", 13000, cuMemsetD32, buffer, word * 3, SIZE / sizeof word);
    report(word, "word");
}

int main(void) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    EXPECT(driver);
    get_address = dlsym(driver, "cuGetProcAddress_v2");
    EXPECT(get_address);
    get_address = resolve("cuGetProcAddress", 12000);
    CALL("cuInit", 2000, cuInit, 0);
    EXPECT(((CUresult(*)(CUcontext *, unsigned, CUdevice))resolve("cuCtxCreate", 3020))(
               &context, 0, 0) == CUDA_SUCCESS);
    CALL("cuMemAlloc", 3020, cuMemAlloc, &buffer, SIZE);
    CALL("cuMemsetD32", 12000, cuMemsetD32, buffer, 7, SIZE / sizeof(uint32_t));
    return serve(COMMANDS({"look_up", look_up}, {"step", step}), NULL);
}
