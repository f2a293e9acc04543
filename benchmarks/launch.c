/* Measures what the library adds to a kernel launch. Each line on stdin names a measurement,
 * "time", "turns", "crowd" or "flood", and is answered by a line of JSON.
 *
 * The cost is far below the difference between two runs of one program, so both sides are timed
 * in this process: batches through the entry point that a program gets alternate with batches
 * through the driver's own. Without the library the two are the same, which shows the noise.
 *
 * "time" has one thread, and the next two have eight. In a "crowd" they launch at once, and the
 * figure is the time that passes for each launch of any of them. Most of that is spent waiting for
 * the driver's lock, which is noisy and hides what comes before it. So in "turns" they wait outside
 * the timed calls instead. Each launch then follows another thread's, and pays for moving whatever
 * the library shares between threads. */
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "benchmarks/check.h"
#include "common/base/util.h"

#define BATCH_LAUNCHES 200 /* fits the driver's queue, so that no launch waits for the GPU */
#define BATCH_PAIRS 1001
#define MEDIAN_RANKS                                                                               \
    31            /* either side of the middle, for 95% confidence: 0.98 * sqrt(BATCH_PAIRS) */
#define STREAMS 8 /* used in turn, so that no side has the luck of one hardware queue */
#define FLOOD_LAUNCHES 1000000
#define THREADS 8
#define THREAD_LAUNCHES (BATCH_LAUNCHES / THREADS)
#define SPINS_BEFORE_YIELDING 4000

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

/* The batches of a measurement. They come in pairs, and each side goes first in every other. */
struct trial {
    const struct route *usual, *direct;
    double launch_ns[2 * BATCH_PAIRS];
};

/* The threads that share each batch. */
struct crew {
    const struct trial *trial;
    bool takes_turns;
    _Alignas(64) atomic_uint arrivals;
    _Alignas(64) atomic_uint turn;
    _Alignas(64) struct share {
        uint64_t start_ns, end_ns, calls_ns;
    } shares[THREADS][2 * BATCH_PAIRS];
};

struct member {
    struct crew *crew;
    unsigned number;
    pthread_t thread;
};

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

ALWAYS_INLINE void launch(const struct route *route, CUstream stream) {
    uint64_t count = 1;
    void *parameters[] = {&buffer, &buffer, &count};
    CHECK(route->cuLaunchKernel(route->function, 1, 1, 1, 1, 1, 1, 0, stream, parameters, NULL));
}

/* Returns the nanoseconds that one launch of the batch took to queue. */
static double run_batch(const struct route *route, unsigned turn) {
    CUstream stream = route->streams[turn % STREAMS];
    uint64_t start_ns = monotonic_ns();
    for (int i = 0; i < BATCH_LAUNCHES; i++)
        launch(route, stream);
    uint64_t duration_ns = monotonic_ns() - start_ns;
    CHECK(route->cuStreamSynchronize(stream));
    return (double)duration_ns / BATCH_LAUNCHES;
}

static unsigned usual_batch(unsigned pair) {
    return 2 * pair + (pair + 1) % 2;
}

static const struct route *route_of(const struct trial *trial, unsigned batch) {
    return batch == usual_batch(batch / 2) ? trial->usual : trial->direct;
}

static void run_alone(struct trial *trial) {
    for (unsigned batch = 0; batch < 2 * BATCH_PAIRS; batch++)
        trial->launch_ns[batch] = run_batch(route_of(trial, batch), batch / 4);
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

static void meet(struct crew *crew) {
    await(&crew->arrivals, (crew->arrivals++ / THREADS + 1) * THREADS);
}

static struct share run_share(const struct member *member, unsigned batch,
                              const struct route *route, CUstream stream) {
    struct crew *crew = member->crew;
    struct share share = {.start_ns = monotonic_ns()};
    for (unsigned i = 0; i < THREAD_LAUNCHES; i++) {
        if (crew->takes_turns) {
            await(&crew->turn, batch * BATCH_LAUNCHES + i * THREADS + member->number);
            uint64_t start_ns = monotonic_ns();
            launch(route, stream);
            share.calls_ns += monotonic_ns() - start_ns;
            crew->turn++;
        } else {
            launch(route, stream);
        }
    }
    share.end_ns = monotonic_ns();
    return share;
}

static void *run_member(void *argument) {
    const struct member *member = argument;
    struct crew *crew = member->crew;
    CHECK(crew->trial->usual->cuCtxSetCurrent(context));
    for (unsigned batch = 0; batch < 2 * BATCH_PAIRS; batch++) {
        const struct route *route = route_of(crew->trial, batch);
        CUstream stream = route->streams[(member->number + batch / 2) % STREAMS];
        meet(crew);
        crew->shares[member->number][batch] = run_share(member, batch, route, stream);
        meet(crew);
        CHECK(route->cuStreamSynchronize(stream));
    }
    return NULL;
}

static double crew_launch_ns(const struct crew *crew, unsigned batch) {
    struct share all = {.start_ns = UINT64_MAX};
    for (unsigned i = 0; i < THREADS; i++) {
        const struct share *share = &crew->shares[i][batch];
        all.start_ns = MIN(all.start_ns, share->start_ns);
        all.end_ns = MAX(all.end_ns, share->end_ns);
        all.calls_ns += share->calls_ns;
    }
    return (double)(crew->takes_turns ? all.calls_ns : all.end_ns - all.start_ns) / BATCH_LAUNCHES;
}

static void run_crew(struct trial *trial, bool takes_turns) {
    static struct crew crew;
    crew.trial = trial;
    crew.takes_turns = takes_turns;
    crew.arrivals = crew.turn = 0;

    struct member members[THREADS];
    for (unsigned i = 0; i < THREADS; i++) {
        members[i] = (struct member){.crew = &crew, .number = i};
        if (thread_start(&members[i].thread, run_member, &members[i]) < 0)
            errx(1, "cannot start a thread");
    }
    for (unsigned i = 0; i < THREADS; i++)
        pthread_join(members[i].thread, NULL);
    for (unsigned batch = 0; batch < 2 * BATCH_PAIRS; batch++)
        trial->launch_ns[batch] = crew_launch_ns(&crew, batch);
}

static void run_in_turns(struct trial *trial) {
    run_crew(trial, true);
}

static void run_in_crowd(struct trial *trial) {
    run_crew(trial, false);
}

static int compare_doubles(const void *left, const void *right) {
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

/* Sorts the samples. */
static const double *median(double samples[BATCH_PAIRS]) {
    qsort(samples, BATCH_PAIRS, sizeof *samples, compare_doubles);
    return &samples[BATCH_PAIRS / 2];
}

/* `noise_ns` is half of the median's confidence interval. */
static void print_trial(const struct trial *trial) {
    double direct_ns[BATCH_PAIRS], added_ns[BATCH_PAIRS];
    for (unsigned pair = 0; pair < BATCH_PAIRS; pair++) {
        direct_ns[pair] = trial->launch_ns[usual_batch(pair) ^ 1];
        added_ns[pair] = trial->launch_ns[usual_batch(pair)] - direct_ns[pair];
    }
    const double *added = median(added_ns);
    printf("{\"intercepted\": %s, \"driver_ns\": %.1f, \"added_ns\": %.1f, \"noise_ns\": %.1f}\n",
           trial->usual->cuLaunchKernel != trial->direct->cuLaunchKernel ? "true" : "false",
           *median(direct_ns), *added, (added[MEDIAN_RANKS] - added[-MEDIAN_RANKS]) / 2);
}

/* The usual route keeps its first handles, so that after a resume it pays for translating them.
 * The direct one needs the driver's present handles, and makes them each time. */
static void time_launches(const struct route *usual, struct route *direct,
                          void (*run)(struct trial *)) {
    struct trial trial = {.usual = usual, .direct = direct};
    run_batch(usual, 0); /* after a resume, this makes the new context current */
    route_open(direct);
    run(&trial);
    route_close(direct);
    print_trial(&trial);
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
    for (unsigned i = 0; i < FLOOD_LAUNCHES / BATCH_LAUNCHES; i++)
        run_batch(route, i);
    printf("{\"launches\": %d, \"growth_bytes\": %ld}\n", FLOOD_LAUNCHES,
           resident_bytes() - before);
}

int main(void) {
    /* The library replaces dlsym. The C library's own finds the driver's own functions. */
    void *libdl = found(dlopen("libdl.so.2", RTLD_NOW));
    struct route direct = route_find(found(dlvsym(libdl, "dlsym", "GLIBC_2.2.5")));
    struct route usual = route_find(dlsym);

    CHECK(usual.cuInit(0));
    CHECK(usual.cuDevicePrimaryCtxRetain(&context, 0));
    CHECK(usual.cuCtxSetCurrent(context));
    CHECK(usual.cuMemAlloc_v2(&buffer, MIB));
    route_open(&usual);

    for (char line[16]; fgets(line, sizeof line, stdin); (void)fflush(stdout)) {
        if (strcmp(line, "time\n") == 0)
            time_launches(&usual, &direct, run_alone);
        else if (strcmp(line, "turns\n") == 0)
            time_launches(&usual, &direct, run_in_turns);
        else if (strcmp(line, "crowd\n") == 0)
            time_launches(&usual, &direct, run_in_crowd);
        else if (strcmp(line, "flood\n") == 0)
            flood(&usual);
        else
            errx(2, "expected \"time\", \"turns\", \"crowd\" or \"flood\"");
    }
    return 0;
}
