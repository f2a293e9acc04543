/* Threads that never stop calling the driver, and check every result as they go. */
#include <semaphore.h>
#include <stdatomic.h>

#include "harness/gpu.h"

#define SIZE (96 * KIB)

static struct worker {
    pthread_t thread;
    uint32_t seed;
    uint64_t digest;
    atomic_bool asked;
} workers[4];

static CUcontext context;
static CUfunction fill, add_to;
static atomic_bool stopping;
static sem_t answered;

/* Makes, uses and destroys one object of each kind. */
static uint64_t work_once(uint32_t seed, CUdeviceptr total) {
    CUmodule module = load_kernels();
    CUstream stream = new_stream();
    CUevent done = new_event(CU_EVENT_BLOCKING_SYNC);
    CUdeviceptr buffer = allocate(SIZE);
    void *copy;
    CHECK(cuMemAllocHost(&copy, SIZE));
    launch_over(fill, stream, buffer, SIZE, seed);
    launch_over(function_of(module, "mix"), stream, buffer, SIZE, seed);
    launch(add_to, stream, ARGUMENTS(&total, &(uint32_t){1}));
    CHECK(cuMemcpyDtoHAsync(copy, buffer, SIZE, stream));
    CHECK(cuEventRecord(done, stream));
    CHECK(cuEventSynchronize(done));
    uint64_t digest = digest_host(copy, SIZE);
    CHECK(cuMemFreeHost(copy));
    CHECK(cuMemFree(buffer));
    CHECK(cuEventDestroy(done));
    CHECK(cuStreamDestroy(stream));
    CHECK(cuModuleUnload(module));
    return digest;
}

static void *work(void *argument) {
    struct worker *worker = argument;
    CHECK(cuCtxSetCurrent(context));
    CUdeviceptr total = allocate(sizeof(uint32_t));
    CHECK(cuMemsetD32(total, 0, 1));
    CHECK(cuCtxSynchronize());
    worker->digest = work_once(worker->seed, total);
    for (uint32_t rounds = 2; !stopping; rounds++) {
        EXPECT(work_once(worker->seed, total) == worker->digest);
        EXPECT(read_word(total) == rounds);
        if (atomic_exchange(&worker->asked, false))
            sem_post(&answered);
    }
    return NULL;
}

/* Replies once every thread has finished a round. */
static void step(void) {
    for (size_t i = 0; i < COUNT_OF(workers); i++) {
        workers[i].asked = true;
        EXPECT(sem_wait(&answered) == 0);
        report(workers[i].digest, "digest %zu", i);
    }
}

int main(void) {
    context = open_gpu();
    CUmodule module = load_kernels();
    fill = function_of(module, "fill");
    add_to = function_of(module, "add_to");
    EXPECT(sem_init(&answered, 0, 0) == 0);
    for (size_t i = 0; i < COUNT_OF(workers); i++) {
        workers[i].seed = i + 1;
        EXPECT(pthread_create(&workers[i].thread, NULL, work, &workers[i]) == 0);
    }
    int status = serve(COMMANDS({"step", step}), NULL);
    stopping = true;
    for (size_t i = 0; i < COUNT_OF(workers); i++)
        pthread_join(workers[i].thread, NULL);
    return status;
}
