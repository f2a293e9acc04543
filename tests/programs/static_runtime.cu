// A program on the statically linked CUDA runtime. It takes a step for each line that it reads.
#include <cstdio>
#include <cstdlib>
#include <cstring>

#define CHECK(call)                                                                                \
    if (cudaError_t status = (call)) {                                                             \
        fprintf(stderr, "%s: %s\n", #call, cudaGetErrorName(status));                              \
        exit(1);                                                                                   \
    }

static __device__ unsigned launches;
static unsigned *value;
static cudaStream_t stream;

static __global__ void advance(unsigned *state) {
    *state = *state * 31 + ++launches;
}

static void set_up() {
    CHECK(cudaStreamCreate(&stream));
    CHECK(cudaMalloc(&value, sizeof *value));
    CHECK(cudaMemset(value, 1, sizeof *value));
}

static void step() {
    unsigned result, count;
    advance<<<1, 1, 0, stream>>>(value);
    CHECK(cudaGetLastError());
    CHECK(cudaMemcpy(&result, value, sizeof result, cudaMemcpyDeviceToHost));
    CHECK(cudaMemcpyFromSymbol(&count, launches, sizeof count));
    printf("{\"value\": %u, \"launches\": %u}\n", result, count);
}

int main() {
    setvbuf(stdout, nullptr, _IOLBF, 0);
    set_up();
    puts("{}");
    for (char line[64]; fgets(line, sizeof line, stdin); step()) {
        if (strcmp(line, "reset\n") == 0) {
            CHECK(cudaDeviceReset());
            set_up();
        }
    }
}
