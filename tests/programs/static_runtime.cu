// A program on the statically linked CUDA runtime. It takes a step for each line that it reads.
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <unistd.h>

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

static std::atomic<unsigned> rounds;
static std::atomic<bool> stops;

// What PyTorch's watchdog for NCCL asks, and what monitors do.
static void watch(cudaEvent_t event) {
    for (; !stops; rounds++, usleep(1000)) {
        int device;
        size_t free_bytes, total;
        cudaStreamCaptureMode mode = cudaStreamCaptureModeThreadLocal;
        CHECK(cudaGetDevice(&device));
        CHECK(cudaSetDevice(device));
        CHECK(cudaThreadExchangeStreamCaptureMode(&mode));
        CHECK(cudaEventQuery(event));
        CHECK(cudaThreadExchangeStreamCaptureMode(&mode));
        CHECK(cudaMemGetInfo(&free_bytes, &total));
        CHECK(cudaGetLastError());
    }
}

int main() {
    std::thread watchdog;
    setvbuf(stdout, nullptr, _IOLBF, 0);
    set_up();
    puts("{}");
    for (char line[64]; fgets(line, sizeof line, stdin);) {
        if (strcmp(line, "reset\n") == 0) {
            CHECK(cudaDeviceReset());
            set_up();
        } else if (strcmp(line, "watch\n") == 0) {
            cudaEvent_t event;
            CHECK(cudaEventCreate(&event));
            watchdog = std::thread(watch, event);
        } else if (strcmp(line, "rounds\n") == 0) {
            for (unsigned wanted = rounds + 20; rounds < wanted;)
                usleep(1000);
            puts("{}");
            continue;
        }
        step();
    }
    stops = true;
    if (watchdog.joinable())
        watchdog.join();
}
