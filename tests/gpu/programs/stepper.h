// Drives a workload in CUDA C, by the lines that stepper.py describes.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <poll.h>
#include <unistd.h>

#define CHECK(call)                                                                                \
    do {                                                                                           \
        if (int status_ = (call)) {                                                                \
            fprintf(stderr, "%s:%d: %s gave %d\n", __FILE__, __LINE__, #call, status_);            \
            exit(1);                                                                               \
        }                                                                                          \
    } while (0)

// A state is SIDE by SIDE floats, and a kernel has a thread for each.
constexpr unsigned SIDE = 128, COUNT = SIDE * SIDE;
constexpr size_t BYTES = COUNT * sizeof(float);

inline __device__ unsigned here() {
    return blockIdx.x * SIDE + threadIdx.x;
}

static __global__ void seed(float *state) {
    state[here()] = sinf(here());
}

// Chaotic, so that a wrong bit spreads.
static __global__ void stir(const float *source, float *target, float gain) {
    target[here()] = sinf(gain * source[here()] + source[(here() + SIDE + 1) % COUNT]);
}

static __global__ void fold(const float *state, unsigned *history) {
    history[here()] = history[here()] * 31 + __float_as_uint(state[here()]);
}

inline cudaStream_t new_stream() {
    cudaStream_t stream;
    CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    return stream;
}

inline float *new_state(cudaStream_t stream) {
    float *state;
    CHECK(cudaMalloc(&state, BYTES));
    seed<<<SIDE, SIDE, 0, stream>>>(state);
    return state;
}

inline void answer(unsigned rounds, cudaStream_t stream, const float *state,
                   const unsigned *history) {
    static float seen[COUNT], before[COUNT];
    static unsigned words[COUNT];
    memcpy(before, seen, BYTES);
    CHECK(cudaMemcpyAsync(seen, state, BYTES, cudaMemcpyDeviceToHost, stream));
    CHECK(cudaMemcpyAsync(words, history, BYTES, cudaMemcpyDeviceToHost, stream));
    CHECK(cudaStreamSynchronize(stream));

    uint64_t digest = 0xcbf29ce484222325; // FNV-1a, by words
    bool finite = true, varied = false;
    for (unsigned i = 0; i < COUNT; i++) {
        digest = (digest ^ words[i]) * 0x100000001b3;
        finite &= std::isfinite(seen[i]);
        varied |= seen[i] != seen[0];
    }
    if (!finite || !varied || memcmp(before, seen, BYTES) == 0) {
        fputs("the state is useless, or stuck\n", stderr);
        exit(1);
    }
    printf("%u %016lx\n", rounds, digest);
}

inline bool line_waits() {
    pollfd input = {STDIN_FILENO, POLLIN, 0};
    return poll(&input, 1, 0) > 0;
}

// `step` takes the number of a round, and queues work on `stream` that changes `state`.
template <typename Step> int drive(cudaStream_t stream, const float *state, Step step) {
    constexpr unsigned QUEUED_ROUNDS_MAX = 16;
    unsigned *history, number = 0;
    CHECK(cudaMalloc(&history, BYTES));
    CHECK(cudaMemsetAsync(history, 0, BYTES, stream));
    auto run_round = [&] {
        step(number++);
        fold<<<SIDE, SIDE, 0, stream>>>(state, history);
        CHECK(cudaGetLastError());
        if (number % QUEUED_ROUNDS_MAX == 0)
            CHECK(cudaStreamSynchronize(stream));
    };

    setvbuf(stdin, nullptr, _IONBF, 0); // or poll could miss a line
    setvbuf(stdout, nullptr, _IOLBF, 0);
    for (char line[64]; fgets(line, sizeof line, stdin);) {
        unsigned first = number;
        if (strcmp(line, "pids\n") == 0) {
            printf("%d\n", getpid());
            continue;
        }
        if (strcmp(line, "run\n") == 0) {
            puts("running");
            do
                run_round();
            while (!line_waits());
            if (!fgets(line, sizeof line, stdin))
                break;
        } else {
            for (long left = atol(line); left > 0; left--)
                run_round();
        }
        answer(number - first, stream, state, history);
    }
    return 0;
}
