/* Keeps the address of a module's global: on the host and, when asked, where kernels find it. */
#include <sys/mman.h>

#include "harness/gpu.h"

static CUmodule module;
static CUdeviceptr counter, scratch, slot;
static void *pinned_slot;

static void step(void) {
    CUdeviceptr again;
    CHECK(cuModuleGetGlobal(&again, NULL, module, "counter"));
    EXPECT(again == counter);
    uint32_t value = read_word(counter);
    report(value, "read");
    CHECK(cuMemcpyHtoD(counter, &(uint32_t){value + 10}, sizeof value));
    report(result_of(function_of(module, "count_up"), NULL), "after a copy");
    CHECK(cuMemsetD32(counter, value + 100, 1));
    report(result_of(function_of(module, "count_up"), NULL), "after a memset");
    launch(function_of(module, "add_to"), NULL, ARGUMENTS(&counter, &(uint32_t){1000}));
    report(result_of(function_of(module, "count_up"), NULL), "after a launch");
    CHECK(cuMemcpyDtoD(scratch, counter, sizeof value));
    report(read_word(scratch), "copied on the device");
}

static void add_through_upload(CUdeviceptr *source, size_t size) {
    CUdeviceptr buffer = allocate(size), last = buffer + size - sizeof counter;
    source[size / sizeof counter - 1] = counter;
    CHECK(cuMemcpyHtoDAsync(buffer, source, size, NULL));
    launch(function_of(module, "add_through"), NULL, ARGUMENTS(&last, &(uint32_t){3}));
    report(read_word(counter), "through %zu bytes", size);
    CHECK(cuMemFree(buffer));
}

static void upload(void) {
    static CUdeviceptr pageable[64 * KIB / sizeof counter];
    void *pinned;
    add_through_upload(pageable, sizeof counter);
    add_through_upload(pageable, sizeof pageable);
    CHECK(cuMemAllocHost(&pinned, KIB));
    add_through_upload(pinned, KIB);
    CHECK(cuMemFreeHost(pinned));
}

/* In bulk data, a word that equals the address means nothing. */
static void upload_bulk(void) {
    static CUdeviceptr words[64 * KIB / sizeof counter + 1];
    CUdeviceptr buffer = allocate(sizeof words);
    words[0] = counter;
    CHECK(cuMemcpyHtoD(buffer, words, sizeof words));
    report(digest_device(buffer, sizeof words) == digest_host(words, sizeof words), "unchanged");
    CHECK(cuMemFree(buffer));
}

/* Reports whether other memory could be put where the global was. */
static void squat(void) {
    void *page = (void *)(counter / PAGE_BYTES * PAGE_BYTES);
    report(mmap(page, PAGE_BYTES, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1,
                0) == page,
           "mapped");
}

static void leak_from_kernel(void) {
    slot = allocate(sizeof(CUdeviceptr));
    launch(function_of(module, "leak_address"), NULL, ARGUMENTS(&slot));
}

static void leak_from_host(void) {
    slot = allocate(3 * MIB) + 2 * MIB + 8;
    CHECK(cuMemcpyHtoD(slot, &counter, sizeof counter));
}

static void leak_to_pinned(void) {
    CHECK(cuMemAllocHost(&pinned_slot, sizeof counter));
    *(CUdeviceptr *)pinned_slot = counter;
    slot = (CUdeviceptr)pinned_slot;
}

static void use_leak(void) {
    launch(function_of(module, "add_through"), NULL, ARGUMENTS(&slot, &(uint32_t){7}));
    report(read_word(counter), "counter");
}

static void free_leak(void) {
    CUdeviceptr base;
    CHECK(cuMemGetAddressRange(&base, NULL, slot));
    CHECK(pinned_slot ? cuMemFreeHost(pinned_slot) : cuMemFree(base));
}

int main(void) {
    open_gpu();
    /* Leaves a gap before the global, so that a replay puts it somewhere else. */
    CUmodule earlier = load_kernels();
    result_of(function_of(earlier, "count_up"), NULL);
    module = load_kernels();
    CHECK(cuModuleGetGlobal(&counter, NULL, module, "counter"));
    CHECK(cuModuleUnload(earlier));
    scratch = allocate(sizeof(uint32_t));
    return serve(COMMANDS({"step", step}, {"upload", upload}, {"upload_bulk", upload_bulk},
                          {"squat", squat}, {"leak_from_kernel", leak_from_kernel},
                          {"leak_from_host", leak_from_host}, {"leak_to_pinned", leak_to_pinned},
                          {"use_leak", use_leak}, {"free_leak", free_leak}),
                 NULL);
}
