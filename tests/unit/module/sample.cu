/* Built in several ways, to give the parser each kind of symbol and relocation. */
#include <stdio.h>

__device__ int initialised = 5;
__device__ int zeroed[100];
__constant__ int constants[4] = {1, 2, 3, 4};
__constant__ int *constant_pointer = &initialised;
__device__ struct {
    long before;
    int *pointer;
} holder = {1, &zeroed[3]};

__device__ __noinline__ int twice(int x) {
    return 2 * x;
}

__device__ __noinline__ int traced(int x) {
    printf("%d\n", x);
    return twice(x) + 1;
}

#ifdef AS_NCCL
#define table ncclDevFuncTable
#endif
#ifdef POINTER_IN_DATA
__device__ int (*table[2])(int) = {twice, traced};
#endif
#ifdef MANAGED
__managed__ int shared_with_host;
#endif

extern "C" __global__ void sample(long *out, int i) {
    __shared__ int scratch[32];
    scratch[threadIdx.x] = traced(i);
    __syncthreads();
    out[0] =
        scratch[i] + initialised + zeroed[i]++ + constants[i] + *constant_pointer + *holder.pointer;
#ifdef POINTER_IN_DATA
    out[1] = table[i](i);
#endif
#ifdef POINTER_IN_CODE
    out[1] = (long)twice;
#endif
#ifdef MANAGED
    shared_with_host++;
#endif
}
