/* Memory that the program maps itself: one handle at two addresses, the second read-only; one that
 * it has released while mapped; and one that it keeps unmapped between steps. */
#include "harness/workload.h"

#define SIZE (4 * MIB)
#define WINDOW (4 * SIZE)

static const CUmemLocation device = {.type = CU_MEM_LOCATION_TYPE_DEVICE};
static CUdeviceptr window;
static CUmemGenericAllocationHandle aliased, unmapped;
static CUfunction mix;
static uint32_t turn;

static CUmemGenericAllocationHandle create(CUmemAllocationHandleType type) {
    CUmemGenericAllocationHandle handle;
    CUmemAllocationProp properties = {
        .type = CU_MEM_ALLOCATION_TYPE_PINNED, .requestedHandleTypes = type, .location = device};
    CHECK(cuMemCreate(&handle, SIZE, &properties, 0));
    return handle;
}

static CUdeviceptr map(size_t place, CUmemGenericAllocationHandle handle,
                       CUmemAccess_flags access) {
    CUdeviceptr address = window + place * SIZE;
    CHECK(cuMemMap(address, SIZE, 0, handle, 0));
    CHECK(cuMemSetAccess(address, SIZE, &(CUmemAccessDesc){device, access}, 1));
    return address;
}

static void unmap(size_t place, size_t count) {
    CHECK(cuCtxSynchronize());
    CHECK(cuMemUnmap(window + place * SIZE, count * SIZE));
}

static void report_place(size_t place) {
    CUdeviceptr address = window + place * SIZE;
    CUmemGenericAllocationHandle handle;
    CUmemAllocationProp properties;
    unsigned long long access;
    CHECK(cuMemGetAccess(&access, &device, address));
    CHECK(cuMemRetainAllocationHandle(&handle, (void *)address));
    CHECK(cuMemGetAllocationPropertiesFromHandle(&properties, handle));
    CHECK(cuMemRelease(handle));
    report(access, "access %zu", place);
    report(handle == aliased, "aliased %zu", place);
    report(properties.requestedHandleTypes, "types %zu", place);
    report(digest_device(address, SIZE), "digest %zu", place);
}

static void step(void) {
    map(3, unmapped, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
    for (size_t place = 0; place < 4; place += place ? 1 : 2)
        launch_over(mix, NULL, window + place * SIZE, SIZE, ++turn);
    for (size_t place = 0; place < 4; place++)
        report_place(place);
    unmap(3, 1);
}

static void where(void) {
    report(window, "window");
    report(read_word(window + SIZE), "word");
}

static void release(void) {
    unmap(0, 3);
    CHECK(cuMemRelease(aliased));
    CHECK(cuMemRelease(unmapped));
    CHECK(cuMemAddressFree(window, WINDOW));
}

static void map_again(void) {
    unmap(1, 1);
    map(1, aliased, CU_MEM_ACCESS_FLAGS_PROT_READ);
}

static void export(void) {
    int fd;
    CHECK(cuMemExportToShareableHandle(&fd, aliased, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0));
}

int main(void) {
    open_gpu();
    mix = function_of(load_kernels(), "mix");
    CHECK(cuMemAddressReserve(&window, WINDOW, 0, 0, 0));
    aliased = create(CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    unmapped = create(CU_MEM_HANDLE_TYPE_NONE);
    CUmemGenericAllocationHandle released = create(CU_MEM_HANDLE_TYPE_NONE);
    CHECK(cuMemsetD8(map(0, aliased, CU_MEM_ACCESS_FLAGS_PROT_READWRITE), 1, SIZE));
    map(1, aliased, CU_MEM_ACCESS_FLAGS_PROT_READ);
    CHECK(cuMemsetD8(map(2, released, CU_MEM_ACCESS_FLAGS_PROT_READWRITE), 2, SIZE));
    CHECK(cuMemRelease(released));
    CHECK(cuMemsetD8(map(3, unmapped, CU_MEM_ACCESS_FLAGS_PROT_READWRITE), 3, SIZE));
    unmap(3, 1);
    return serve(COMMANDS({"step", step}, {"where", where}, {"release", release},
                          {"map_again", map_again}, {"export", export}),
                 NULL);
}
