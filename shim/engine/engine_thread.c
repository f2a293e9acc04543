#include "shim/engine/engine_thread.h"

#include <malloc.h>
#include <semaphore.h>
#include <sys/mman.h>

#include "common/base/failure.h"
#include "common/base/util.h"
#include "shim/objects/graphs/deferred.h"

#define LARGE_BLOCK (256 * KIB)

static struct {
    bool started;
    sem_t asked, answered;
    int (*work)(void *context);
    void *context;
    int result;
    char text[FAILURE_TEXT_MAX];
} engine_thread;

static void wait_for(sem_t *semaphore) {
    while (sem_wait(semaphore) < 0)
        continue;
}

static void *run_engine_thread(void *argument) {
    (void)argument;
    for (;;) {
        while (deferred_build_in_background())
            continue;
        wait_for(&engine_thread.asked);
        engine_thread.result = engine_thread.work(engine_thread.context);
        COPY_TEXT(engine_thread.text, failure_text());
        (void)sem_post(&engine_thread.answered);
    }
    return NULL;
}

int engine_thread_run(int (*work)(void *context), void *context) {
    if (!engine_thread.started) {
        (void)sem_init(&engine_thread.asked, 0, 0);
        (void)sem_init(&engine_thread.answered, 0, 0);
        TRY(thread_start_detached("gpusnap-engine", run_engine_thread, NULL));
        engine_thread.started = true;
    }
    engine_thread.work = work;
    engine_thread.context = context;
    (void)sem_post(&engine_thread.asked);
    wait_for(&engine_thread.answered);
    return engine_thread.result < 0 ? fail(-engine_thread.result, "%s", engine_thread.text) : 0;
}

/* The linker sends this library's own calls to free() here. malloc_trim() does not reach the top of
 * a thread's arena, which is where large blocks end up. */
void __real_free(void *block);
void __wrap_free(void *block);

void __wrap_free(void *block) {
    size_t size = block ? malloc_usable_size(block) : 0;
    if (size >= LARGE_BLOCK) {
        uintptr_t start = round_up((uintptr_t)block, PAGE_BYTES);
        uintptr_t end = ((uintptr_t)block + size) / PAGE_BYTES * PAGE_BYTES;
        (void)madvise((void *)start, end - start, MADV_DONTNEED);
    }
    __real_free(block);
}
