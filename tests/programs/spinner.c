/* The workload, beside a kernel that runs until the host lets it go. */
#include <stdatomic.h>

#include "harness/workload.h"

static CUfunction spin;
static CUstream stream;
static atomic_int *flag;

static void start_spinning(void) {
    *flag = 0;
    launch(spin, stream, ARGUMENTS(&flag));
}

/* The kernel cannot end until a driver call has gone through. */
static void stop_spinning(void) {
    EXPECT(cuStreamQuery(stream) == CUDA_ERROR_NOT_READY);
    *flag = 1;
}

int main(void) {
    workload_open();
    spin = function_of(load_kernels(), "spin");
    stream = new_stream();
    CHECK(cuMemAllocHost((void **)&flag, sizeof *flag));
    return serve(COMMANDS({"spin", start_spinning}, {"stop", stop_spinning}), workload_commands);
}
