/* Measures what the library adds to a kernel launch. Each line on stdin names a measurement,
 * "time" or "flood", and is answered by a line of JSON.
 *
 * The cost is far below the difference between two runs of one program, so both sides are timed
 * in this process: batches through the entry point that a program gets alternate with batches
 * through the driver's own. Without the library the two are the same, which shows the noise. */
#include <cuda.h>
#include <dlfcn.h>
#include <err.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "common/base/util.h"

#define BATCH_LAUNCHES 200 /* fits the driver's queue, so that no launch waits for the GPU */
#define BATCH_PAIRS 1001
#define STREAMS 8 /* used in turn, so that no side has the luck of one hardware queue */
#define FLOOD_LAUNCHES 1000000

#define CHECK(call) check(call, #call)

#define ENTRY_POINTS(X)                                                                            \
    X(cuInit)                                                                                      \
    X(cuDevicePrimaryCtxRetain)                                                                    \
    X(cuCtxSetCurrent)                                                                             \
    X(cuMemAlloc_v2)                                                                               \
    X(cuModuleLoadData)                                                                            \
    X(cuModuleGetFunction)                                                                         \
    X(cuModuleUnload)                                                                              \
    X(cuStreamCreate)                                                                              \
    X(cuStreamSynchronize)                                                                         \
    X(cuStreamDestroy_v2)                                                                          \
    X(cuLaunchKernel)

/* One way into the driver, with handles that were made through it. */
struct route {
#define DECLARE(name) __typeof__(name) *name;
    ENTRY_POINTS(DECLARE)
    CUmodule module;
    CUfunction function;
    CUstream streams[STREAMS];
};

typedef void *lookup_function(void *library, const char *name);

/* It has a global, as frameworks do, so after a resume its parameters are searched as well. */
static const char kernel_source[] =
    ".version 7.0\n.target sm_75\n.address_size 64\n.visible .global .u32 counter;\n"
    ".visible .entry idle(.param .u64 to, .param .u64 from, .param .u64 count)\n{\nret;\n}\n";

static CUdeviceptr buffer;

static void check(CUresult result, const char *call) {
    if (result != CUDA_SUCCESS)
        errx(1, "%s failed with status %d", call, result);
}

static void *found(void *result) {
    if (!result)
        errx(1, "%s", dlerror());
    return result;
}

static struct route route_find(lookup_function *lookup) {
    void *driver = found(dlopen("libcuda.so.1", RTLD_NOW));
#define FIND(name) .name = found(lookup(driver, #name)),
    return (struct route){ENTRY_POINTS(FIND)};
}

static void route_open(struct route *route) {
    CHECK(route->cuModuleLoadData(&route->module, kernel_source));
    CHECK(route->cuModuleGetFunction(&route->function, route->module, "idle"));
    for (int i = 0; i < STREAMS; i++)
        CHECK(route->cuStreamCreate(&route->streams[i], CU_STREAM_NON_BLOCKING));
}

static void route_close(struct route *route) {
    for (int i = 0; i < STREAMS; i++)
        CHECK(route->cuStreamDestroy_v2(route->streams[i]));
    CHECK(route->cuModuleUnload(route->module));
}

/* Returns the nanoseconds that one launch of the batch took to queue. */
static double run_batch(const struct route *route, int turn) {
    CUstream stream = route->streams[turn % STREAMS];
    uint64_t count = 1;
    void *parameters[] = {&buffer, &buffer, &count};
    uint64_t start_ns = monotonic_ns();
    for (int i = 0; i < BATCH_LAUNCHES; i++)
        CHECK(
            route->cuLaunchKernel(route->function, 1, 1, 1, 1, 1, 1, 0, stream, parameters, NULL));
    uint64_t duration_ns = monotonic_ns() - start_ns;
    CHECK(route->cuStreamSynchronize(stream));
    return (double)duration_ns / BATCH_LAUNCHES;
}

static int compare_doubles(const void *left, const void *right) {
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

static double median(double samples[BATCH_PAIRS]) {
    qsort(samples, BATCH_PAIRS, sizeof *samples, compare_doubles);
    return samples[BATCH_PAIRS / 2];
}

/* The usual route keeps its first handles, so that after a resume it pays for translating them.
 * The direct one needs the driver's present handles, and makes them each time. */
static void time_launches(const struct route *usual, struct route *direct) {
    double direct_ns[BATCH_PAIRS], added_ns[BATCH_PAIRS];
    run_batch(usual, 0); /* after a resume, this makes the new context current */
    route_open(direct);
    for (int i = 0; i < BATCH_PAIRS; i++) {
        bool usual_first = i % 2;
        double first_ns = run_batch(usual_first ? usual : direct, i / 2);
        double second_ns = run_batch(usual_first ? direct : usual, i / 2);
        direct_ns[i] = usual_first ? second_ns : first_ns;
        added_ns[i] = usual_first ? first_ns - second_ns : second_ns - first_ns;
    }
    route_close(direct);
    printf("{\"intercepted\": %s, \"driver_ns\": %.1f, \"added_ns\": %.1f}\n",
           usual->cuLaunchKernel != direct->cuLaunchKernel ? "true" : "false", median(direct_ns),
           median(added_ns));
}

static long resident_bytes(void) {
    char line[256];
    FILE *file = fopen("/proc/self/statm", "re");
    if (!file || !fgets(line, sizeof line, file))
        err(1, "cannot read /proc/self/statm");
    (void)fclose(file);
    return strtol(line + strcspn(line, " "), NULL, 10) * sysconf(_SC_PAGESIZE);
}

static void flood(const struct route *route) {
    long before = resident_bytes();
    for (int i = 0; i < FLOOD_LAUNCHES / BATCH_LAUNCHES; i++)
        run_batch(route, i);
    printf("{\"launches\": %d, \"growth_bytes\": %ld}\n", FLOOD_LAUNCHES,
           resident_bytes() - before);
}

int main(void) {
    /* The library replaces dlsym. The C library's own finds the driver's own functions. */
    void *libdl = found(dlopen("libdl.so.2", RTLD_NOW));
    struct route direct = route_find(found(dlvsym(libdl, "dlsym", "GLIBC_2.2.5")));
    struct route usual = route_find(dlsym);

    CUcontext context;
    CHECK(usual.cuInit(0));
    CHECK(usual.cuDevicePrimaryCtxRetain(&context, 0));
    CHECK(usual.cuCtxSetCurrent(context));
    CHECK(usual.cuMemAlloc_v2(&buffer, MIB));
    route_open(&usual);

    for (char line[16]; fgets(line, sizeof line, stdin); (void)fflush(stdout)) {
        if (strcmp(line, "time\n") == 0)
            time_launches(&usual, &direct);
        else if (strcmp(line, "flood\n") == 0)
            flood(&usual);
        else
            errx(2, "expected \"time\" or \"flood\"");
    }
    return 0;
}
