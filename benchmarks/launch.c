/* Measures what the library adds to a kernel launch. Each line on stdin names a measurement,
 * "time", "turns", "crowd" or "flood", and is answered by a line of JSON.
 *
 * The cost is far below the difference between two runs of one program, and between two of the
 * driver's streams or functions. So both sides are timed in this process, on the same objects:
 * launches through the entry point that a program gets are paired with launches through the
 * driver's own. Without the library the two are the same, which shows the noise.
 *
 * "time" has one thread, and the next two have eight. In "turns" they wait outside the timed calls.
 * Each launch then follows another thread's, and pays for moving whatever the library shares
 * between threads. In a "crowd" they launch at once, whole batches are paired, and the figure is
 * the time that passes for each launch of any of them. Most of that is spent waiting for the
 * driver's lock, which is noisy and hides what comes before it. */
#include <math.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "benchmarks/check.h"
#include "common/base/util.h"

#define BATCH_LAUNCHES 192 /* fits the driver's queue, so that no launch waits for the GPU */
#define BATCHES 2000
#define STREAMS 8
#define FLOOD_BATCHES 5209 /* a million launches */
#define THREADS 8
#define SPINS_BEFORE_YIELDING 4000

#define ENTRY_POINTS(X)                                                                            \
    X(cuInit)                                                                                      \
    X(cuDevicePrimaryCtxRetain)                                                                    \
    X(cuCtxSetCurrent)                                                                             \
    X(cuMemAlloc_v2)                                                                               \
    X(cuModuleLoadData)                                                                            \
    X(cuModuleGetFunction)                                                                         \
    X(cuStreamBeginCapture_v2)                                                                     \
    X(cuStreamEndCapture)                                                                          \
    X(cuGraphGetNodes)                                                                             \
    X(cuGraphKernelNodeGetParams_v2)                                                               \
    X(cuGraphDestroy)                                                                              \
    X(cuStreamCreate)                                                                              \
    X(cuStreamSynchronize)                                                                         \
    X(cuStreamDestroy_v2)                                                                          \
    X(cuLaunchKernel)

/* One way into the driver, with its handle of the function. */
struct route {
#define DECLARE(name) __typeof__(name) *name;
    ENTRY_POINTS(DECLARE)
    CUfunction function;
};

static struct route usual, direct;
static CUstream streams[STREAMS];

/* The measurement under way. Samples come in pairs, of which either side may go first. */
static struct {
    unsigned threads;
    bool is_crowd;
    _Alignas(64) atomic_uint arrivals;
    _Alignas(64) atomic_uint turn;
    _Alignas(64) struct span { uint64_t start_ns, end_ns; } spans[THREADS][BATCHES];
    size_t pairs;
    double sample_ns[BATCHES * BATCH_LAUNCHES];
} trial;

typedef void *lookup_function(void *library, const char *name);

/* It has a global, as frameworks do, so after a resume its parameters are searched as well. */
static const char kernel_source[] =
    ".version 7.0\n.target sm_75\n.address_size 64\n.visible .global .u32 counter;\n"
    ".visible .entry idle(.param .u64 to, .param .u64 from, .param .u64 count)\n{\nret;\n}\n";

static CUcontext context;
static CUdeviceptr buffer;

static struct route route_find(lookup_function *lookup) {
    void *driver = found(dlopen("libcuda.so.1", RTLD_NOW));
#define FIND(name) .name = found(lookup(driver, #name)),
    return (struct route){ENTRY_POINTS(FIND)};
}

ALWAYS_INLINE void launch(const struct route *route, CUstream stream) {
    uint64_t count = 1;
    void *parameters[] = {&buffer, &buffer, &count};
    CHECK(route->cuLaunchKernel(route->function, 1, 1, 1, 1, 1, 1, 0, stream, parameters, NULL));
}

static bool is_usual(size_t sample) {
    return (sample / 2 * 0x9e3779b97f4a7c15 >> 40 ^ sample) & 1;
}

static const struct route *route_of(size_t sample) {
    return is_usual(sample) ? &usual : &direct;
}

/* Spins, since waking a thread takes as long as many launches. */
static void await(const atomic_uint *counter, unsigned value) {
    for (unsigned spins = 0; *counter < value; spins++) {
        if (spins < SPINS_BEFORE_YIELDING)
            __builtin_ia32_pause();
        else
            sched_yield();
    }
}

static void meet(void) {
    await(&trial.arrivals, (trial.arrivals++ / trial.threads + 1) * trial.threads);
}

static void launch_in_turns(unsigned thread, unsigned batch, CUstream stream) {
    const unsigned share = BATCH_LAUNCHES / trial.threads;
    for (unsigned i = 0; i < share; i++) {
        size_t sample = ((size_t)thread * BATCHES + batch) * share + i;
        const struct route *route = route_of(sample);
        await(&trial.turn, batch * BATCH_LAUNCHES + i * trial.threads + thread);
        uint64_t start_ns = monotonic_ns();
        launch(route, stream);
        trial.sample_ns[sample] = (double)(monotonic_ns() - start_ns);
        trial.turn++;
    }
}

static void launch_in_crowd(unsigned thread, unsigned batch, CUstream stream) {
    const struct route *route = route_of(batch);
    uint64_t start_ns = monotonic_ns();
    for (unsigned i = 0; i < BATCH_LAUNCHES / trial.threads; i++)
        launch(route, stream);
    trial.spans[thread][batch] = (struct span){start_ns, monotonic_ns()};
}

static void *run_thread(void *argument) {
    unsigned thread = (unsigned)(uintptr_t)argument;
    CHECK(usual.cuCtxSetCurrent(context));
    for (unsigned batch = 0; batch < BATCHES; batch++) {
        CUstream stream = streams[(thread + batch / 2) % STREAMS];
        meet();
        (trial.is_crowd ? launch_in_crowd : launch_in_turns)(thread, batch, stream);
        meet();
        CHECK(direct.cuStreamSynchronize(stream));
    }
    return NULL;
}

static double crowd_launch_ns(unsigned batch) {
    struct span all = {.start_ns = UINT64_MAX};
    for (unsigned i = 0; i < trial.threads; i++) {
        all.start_ns = MIN(all.start_ns, trial.spans[i][batch].start_ns);
        all.end_ns = MAX(all.end_ns, trial.spans[i][batch].end_ns);
    }
    return (double)(all.end_ns - all.start_ns) / BATCH_LAUNCHES;
}

static void run_trial(unsigned threads, bool is_crowd) {
    trial.threads = threads;
    trial.is_crowd = is_crowd;
    trial.arrivals = trial.turn = 0;
    trial.pairs = (is_crowd ? BATCHES : COUNT_OF(trial.sample_ns)) / 2;

    pthread_t started[THREADS];
    for (uintptr_t i = 0; i < threads; i++)
        if (thread_start(&started[i], run_thread, (void *)i) < 0)
            errx(1, "cannot start a thread");
    for (unsigned i = 0; i < threads; i++)
        pthread_join(started[i], NULL);
    for (unsigned batch = 0; is_crowd && batch < BATCHES; batch++)
        trial.sample_ns[batch] = crowd_launch_ns(batch);
}

static int compare_doubles(const void *left, const void *right) {
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

/* Sorts the samples. */
static const double *median(double *samples, size_t count) {
    qsort(samples, count, sizeof *samples, compare_doubles);
    return &samples[count / 2];
}

/* `noise_ns` is half of the median's 95% confidence interval. */
static void print_trial(void) {
    static double direct_ns[COUNT_OF(trial.sample_ns) / 2], added_ns[COUNT_OF(direct_ns)];
    for (size_t pair = 0; pair < trial.pairs; pair++) {
        size_t ours = 2 * pair + !is_usual(2 * pair);
        direct_ns[pair] = trial.sample_ns[ours ^ 1];
        added_ns[pair] = trial.sample_ns[ours] - direct_ns[pair];
    }
    const double *added = median(added_ns, trial.pairs);
    const long ranks = lround(0.98 * sqrt((double)trial.pairs));
    printf("{\"intercepted\": %s, \"driver_ns\": %.1f, \"added_ns\": %.1f, \"noise_ns\": %.1f}\n",
           usual.cuLaunchKernel != direct.cuLaunchKernel ? "true" : "false",
           *median(direct_ns, trial.pairs), *added, (added[ranks] - added[-ranks]) / 2);
}

/* The usual route keeps its first handle, so that after a resume it pays for translating that. A
 * capture shows what the driver calls the function now. */
static CUfunction present_function(void) {
    CUgraph graph;
    CUgraphNode node;
    CUDA_KERNEL_NODE_PARAMS parameters;
    CHECK(direct.cuStreamBeginCapture_v2(streams[0], CU_STREAM_CAPTURE_MODE_RELAXED));
    launch(&usual, streams[0]);
    CHECK(direct.cuStreamEndCapture(streams[0], &graph));
    CHECK(direct.cuGraphGetNodes(graph, &node, &(size_t){1}));
    CHECK(direct.cuGraphKernelNodeGetParams_v2(node, &parameters));
    CHECK(direct.cuGraphDestroy(graph));
    return parameters.func;
}

/* New streams have the driver's own handles, and are looked up like any others. */
static void time_launches(unsigned threads, bool is_crowd) {
    for (int i = 0; i < STREAMS; i++)
        CHECK(usual.cuStreamCreate(&streams[i], CU_STREAM_NON_BLOCKING));
    direct.function = present_function();
    run_trial(threads, is_crowd);
    for (int i = 0; i < STREAMS; i++)
        CHECK(usual.cuStreamDestroy_v2(streams[i]));
    print_trial();
}

static long resident_bytes(void) {
    char line[256];
    FILE *file = fopen("/proc/self/statm", "re");
    if (!file || !fgets(line, sizeof line, file))
        err(1, "cannot read /proc/self/statm");
    (void)fclose(file);
    return strtol(line + strcspn(line, " "), NULL, 10) * sysconf(_SC_PAGESIZE);
}

static void flood(void) {
    long before = resident_bytes();
    for (unsigned batch = 0; batch < FLOOD_BATCHES; batch++) {
        for (unsigned i = 0; i < BATCH_LAUNCHES; i++)
            launch(&usual, NULL);
        CHECK(usual.cuStreamSynchronize(NULL));
    }
    printf("{\"launches\": %d, \"growth_bytes\": %ld}\n", FLOOD_BATCHES * BATCH_LAUNCHES,
           resident_bytes() - before);
}

int main(void) {
    /* The library replaces dlsym. The C library's own finds the driver's own functions. */
    void *libdl = found(dlopen("libdl.so.2", RTLD_NOW));
    direct = route_find(found(dlvsym(libdl, "dlsym", "GLIBC_2.2.5")));
    usual = route_find(dlsym);

    CUmodule module;
    CHECK(usual.cuInit(0));
    CHECK(usual.cuDevicePrimaryCtxRetain(&context, 0));
    CHECK(usual.cuCtxSetCurrent(context));
    CHECK(usual.cuMemAlloc_v2(&buffer, MIB));
    CHECK(usual.cuModuleLoadData(&module, kernel_source));
    CHECK(usual.cuModuleGetFunction(&usual.function, module, "idle"));

    for (char line[16]; fgets(line, sizeof line, stdin); (void)fflush(stdout)) {
        if (strcmp(line, "time\n") == 0)
            time_launches(1, false);
        else if (strcmp(line, "turns\n") == 0)
            time_launches(THREADS, false);
        else if (strcmp(line, "crowd\n") == 0)
            time_launches(THREADS, true);
        else if (strcmp(line, "flood\n") == 0)
            flood();
        else
            errx(2, "expected \"time\", \"turns\", \"crowd\" or \"flood\"");
    }
    return 0;
}
