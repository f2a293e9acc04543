/* The plain workload, with memory that comes and goes. */
#include "harness/workload.h"

static CUdeviceptr zeros;
static size_t zeros_size;

static void add_zeros(void) {
    zeros_size = next_number();
    zeros = allocate(zeros_size);
    CHECK(cuMemsetD8(zeros, 0, zeros_size));
}

static void digest_zeros(void) {
    report(digest_device(zeros, zeros_size), "zeros");
}

static void scribble_on_zeros(void) {
    CHECK(cuMemsetD8(zeros, 0x5a, zeros_size));
}

static void free_zeros(void) {
    CHECK(cuMemFree(zeros));
}

int main(void) {
    workload_open();
    return serve(COMMANDS({"add_zeros", add_zeros}, {"digest_zeros", digest_zeros},
                          {"scribble_on_zeros", scribble_on_zeros}, {"free_zeros", free_zeros}),
                 workload_commands);
}
