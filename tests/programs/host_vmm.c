/* A buffer of VMM memory on the host, which both the CPU and the GPU use. As XGBoost's do, it grows
 * by mapping more after its end, or moves. */
#include "harness/gpu.h"

#define PIECE (2 * MIB)
#define PIECES_MAX 4

static const CUmemLocation host = {.type = CU_MEM_LOCATION_TYPE_HOST_NUMA};
static CUmemGenericAllocationHandle handles[PIECES_MAX];
static size_t count;
static CUdeviceptr start;
static CUfunction mix;
static uint32_t turn;

static void map(size_t piece) {
    CUmemAccessDesc grants[] = {
        {{.type = CU_MEM_LOCATION_TYPE_DEVICE}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE},
        {host, CU_MEM_ACCESS_FLAGS_PROT_READWRITE}};
    CHECK(cuMemMap(start + piece * PIECE, PIECE, 0, handles[piece], 0));
    CHECK(cuMemSetAccess(start + piece * PIECE, PIECE, grants, COUNT_OF(grants)));
}

static void grow(void) {
    CUmemAllocationProp properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                      .requestedHandleTypes =
                                          CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
                                      .location = host};
    EXPECT(count < PIECES_MAX);
    CHECK(cuMemCreate(&handles[count], PIECE, &properties, 0));
    map(count++);
}

static void shrink(void) {
    CHECK(cuMemUnmap(start + --count * PIECE, PIECE));
    CHECK(cuMemRelease(handles[count]));
}

static void move(void) {
    CUdeviceptr old = start;
    CHECK(cuMemAddressReserve(&start, PIECES_MAX * PIECE, 0, 0, 0));
    CHECK(cuMemUnmap(old, count * PIECE));
    CHECK(cuMemAddressFree(old, PIECES_MAX * PIECE));
    for (size_t piece = 0; piece < count; piece++)
        map(piece);
}

static void release(void) {
    while (count)
        shrink();
}

static void open_context(void) {
    open_gpu();
    mix = function_of(load_kernels(), "mix");
}

static void reset(void) {
    CHECK(cuDevicePrimaryCtxReset(0));
    open_context();
}

/* Makes no driver call. */
static void touch(void) {
    ((uint32_t *)start)[count * PIECE / sizeof(uint32_t) - 1] += ++turn;
    report(digest_host((void *)start, count * PIECE), "digest");
}

static void step(void) {
    CUdeviceptr last = start + (count - 1) * PIECE, copy = allocate(count * PIECE);
    CUmemGenericAllocationHandle handle;
    CUmemAllocationProp properties;
    unsigned long long access;
    size_t size;
    launch_over(mix, NULL, start, count * PIECE, ++turn);
    CHECK(cuMemcpyAsync(copy, start, count * PIECE, NULL));
    report(digest_device(copy, count * PIECE), "copy");
    CHECK(cuMemFree(copy));
    touch();
    CHECK(cuMemRetainAllocationHandle(&handle, (void *)last));
    CHECK(cuMemGetAllocationPropertiesFromHandle(&properties, handle));
    CHECK(cuMemRelease(handle));
    CHECK(cuMemGetAddressRange(NULL, &size, last + 8)); /* the driver gives no base for this */
    CHECK(cuMemGetAccess(&access, &host, last));
    report(handle == handles[count - 1], "handle");
    report(properties.location.type, "location");
    report(size, "size");
    report(access, "access");
    REPORT_STATUS(cuMemAddressFree(start, PIECES_MAX * PIECE));
}

int main(void) {
    open_context();
    CHECK(cuMemAddressReserve(&start, PIECES_MAX * PIECE, 0, 0, 0));
    return serve(COMMANDS({"grow", grow}, {"shrink", shrink}, {"move", move}, {"release", release},
                          {"reset", reset}, {"touch", touch}, {"step", step}),
                 NULL);
}
