#include "shim/engine/engine_thread.h"

#include <malloc.h>
#include <semaphore.h>
#include <stdio.h>
#include <sys/mman.h>

#include "common/base/failure.h"
#include "common/base/util.h"

#define LARGE_BLOCK (256 * KIB)

static struct {
    bool started;
    sem_t asked, answered;
    int (*work)(void *context);
    void *context;
    int result;
    char text[FAILURE_TEXT_MAX];
} home;

static void wait_for(sem_t *semaphore) {
    while (sem_wait(semaphore) < 0)
        continue;
}

static void *work_at_home(void *argument) {
    (void)argument;
    for (;;) {
        wait_for(&home.asked);
        home.result = home.work(home.context);
        (void)snprintf(home.text, sizeof home.text, "%s", failure_text());
        (void)sem_post(&home.answered);
    }
    return NULL;
}

int heap_run_at_home(int (*work)(void *context), void *context) {
    if (!home.started) {
        (void)sem_init(&home.asked, 0, 0);
        (void)sem_init(&home.answered, 0, 0);
        TRY(thread_start_detached("gpusnap-engine", work_at_home, NULL));
        home.started = true;
    }
    home.work = work;
    home.context = context;
    (void)sem_post(&home.asked);
    wait_for(&home.answered);
    return home.result < 0 ? fail(-home.result, "%s", home.text) : 0;
}

void heap_trim(void) {
    (void)malloc_trim(0);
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
