/* Its constructor uses the GPU until the file "go" exists, and so holds the loader's lock. */
#include <cuda.h>
#include <stdio.h>
#include <unistd.h>

__attribute__((constructor)) static void start_slowly(void) {
    (void)fputs("constructing\n", stderr);
    while (access("go", F_OK) < 0 && cuCtxSynchronize() == CUDA_SUCCESS)
        (void)usleep(100);
}
