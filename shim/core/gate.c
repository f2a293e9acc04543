#include "shim/core/gate.h"

#include <errno.h>
#include <linux/membarrier.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <utlist.h>

#include "common/pool/idle_futex.h"
#include "shim/core/errno_cancel_guard.h"

_Thread_local struct caller gate_caller;
HOT_DATA _Alignas(64) _Atomic uint64_t gate_epoch = 1;
HOT_DATA _Atomic uintptr_t gate_exempt_start, gate_exempt_size;

static struct {
    pthread_mutex_t lock;
    pthread_cond_t opened;
    bool closed, wakes_on_use, answers_polls, closer_fences;
    bool was_used, signals_next_use;
    atomic_bool *use_flag;
    struct waker waker;
    CUresult failure;
    struct caller *callers;
    uint64_t launches_of_ended_threads, uses;
    uint64_t closes_at_launch; /* or 0 */
} gate = {.lock = PTHREAD_MUTEX_INITIALIZER, .opened = PTHREAD_COND_INITIALIZER};

static pthread_key_t thread_end;

/* A later destructor of the thread may call the driver again. It is then listed anew. */
static void unlist_thread(void *caller) {
    (void)caller;
    gate_callbacks.on_thread_end();
    LOCK_SCOPE(&gate.lock);
    gate.launches_of_ended_threads += gate_caller.launches;
    DL_DELETE(gate.callers, &gate_caller);
    gate_caller.launches = 0;
    gate_caller.epoch = gate_caller.poll_epoch = 0;
    gate_caller.prev = NULL;
}

static void create_key(void) {
    (void)pthread_key_create(&thread_end, unlist_thread);
}

static void note_use(const char *name) {
    gate.was_used = true;
    gate.uses++;
    if (gate.use_flag)
        *gate.use_flag = true;
    if (gate.closed && !gate.waker.since_ns)
        gate.waker = (struct waker){name, monotonic_ns()};
    if (gate.signals_next_use || gate.wakes_on_use)
        idle_futex_signal();
    gate.signals_next_use = false;
}

static uint64_t count_launches(void) {
    uint64_t launches = gate.launches_of_ended_threads;
    for (const struct caller *caller = gate.callers; caller; caller = caller->next)
        launches += caller->launches;
    return launches;
}

static CUresult wait_until_open(const char *name, bool polls) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    (void)pthread_once(&once, create_key);

    LOCK_SCOPE(&gate.lock);
    if (!gate_caller.prev) {
        if (pthread_setspecific(thread_end, &gate_caller) != 0)
            return CUDA_ERROR_OUT_OF_MEMORY;
        DL_APPEND(gate.callers, &gate_caller);
    }
    /* The gate may have opened and closed again while it slept, so it says so each time. */
    for (;; pthread_cond_wait(&gate.opened, &gate.lock)) {
        if (gate.failure)
            return gate.failure;
        if (!polls)
            note_use(name);
        if (gate.closes_at_launch && count_launches() >= gate.closes_at_launch)
            gate.closed = true;
        if (!gate.closed || (polls && (gate.wakes_on_use || gate.answers_polls)))
            break;
    }
    gate_caller.depth = 1;
    gate_caller.only_polls = polls;
    if (gate.closed)
        return GATE_ASLEEP;
    if (gate.closes_at_launch) /* so its next call comes this way too */
        return CUDA_SUCCESS;
    gate_caller.poll_epoch = gate_epoch;
    if (!polls)
        gate_caller.epoch = gate_epoch;
    gate_caller.closer_fences = gate.closer_fences;
    return CUDA_SUCCESS;
}

CUresult gate_enter_slowly(const char *name, bool polls) {
    /* On those, the driver runs the program's callbacks and a profiler's, which may call it. */
    if (thread_is_ours)
        return CUDA_SUCCESS;
    gate_caller.depth = 0;
    PRESERVE_THREAD_STATE();
    CUresult status =
        gate_callbacks.load_driver() ? wait_until_open(name, polls) : CUDA_ERROR_NOT_INITIALIZED;
    if (status == CUDA_SUCCESS)
        gate_callbacks.on_slow_entry();
    return status;
}

void gate_exempt_code(uintptr_t start, size_t size) {
    if (start == gate_exempt_start)
        return;
    gate_exempt_start = start;
    gate_exempt_size = size;
}

CUresult gate_enter_again(void) {
    CUresult status = gate_enter("a call that shares memory");
    if (status != CUDA_SUCCESS)
        gate_caller.depth = 1;
    return status;
}

void gate_use_membarrier(void) {
    bool registered = syscall(SYS_membarrier, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED, 0, 0) == 0;
    LOCK_SCOPE(&gate.lock);
    gate.closer_fences = registered;
    gate_epoch++;
}

int gate_close(void) {
    LOCK_SCOPE(&gate.lock);
    gate.closed = true;
    gate_epoch++;
    if (gate.closer_fences && syscall(SYS_membarrier, MEMBARRIER_CMD_PRIVATE_EXPEDITED, 0, 0) < 0)
        return fail_errno(errno, "cannot stop the program's threads: membarrier");
    return 0;
}

bool gate_is_empty(void) {
    LOCK_SCOPE(&gate.lock);
    for (const struct caller *caller = gate.callers; caller; caller = caller->next)
        if (caller->depth > 0)
            return false;
    return true;
}

void gate_open(void) {
    gate_open_for(0);
}

void gate_open_for(uint64_t launches) {
    LOCK_SCOPE(&gate.lock);
    gate.closes_at_launch = launches ? count_launches() + launches : 0;
    gate.closed = gate.wakes_on_use = gate.answers_polls = false;
    gate.waker = (struct waker){0};
    pthread_cond_broadcast(&gate.opened);
}

void gate_set_wake_on_use(bool wakes_on_use) {
    LOCK_SCOPE(&gate.lock);
    gate.wakes_on_use = wakes_on_use;
    pthread_cond_broadcast(&gate.opened);
}

void gate_set_answers_polls(bool answers_polls) {
    LOCK_SCOPE(&gate.lock);
    gate.answers_polls = answers_polls;
    pthread_cond_broadcast(&gate.opened);
}

bool gate_wakes_on_use(void) {
    LOCK_SCOPE(&gate.lock);
    return gate.wakes_on_use;
}

void gate_note_use(const char *cause) {
    LOCK_SCOPE(&gate.lock);
    note_use(cause);
}

bool gate_is_wanted(struct waker *ret_waker) {
    LOCK_SCOPE(&gate.lock);
    *ret_waker = gate.waker;
    return gate.wakes_on_use && gate.waker.since_ns && !gate.failure;
}

static bool is_in_use(void) {
    for (const struct caller *caller = gate.callers; caller; caller = caller->next)
        if (caller->depth > 0 && !caller->only_polls)
            return true;
    return false;
}

bool gate_was_used(atomic_bool *flag) {
    LOCK_SCOPE(&gate.lock);
    bool was_used = gate.was_used;
    if (was_used)
        gate_epoch++;
    was_used |= is_in_use();
    gate.was_used = false;
    gate.signals_next_use = !was_used;
    gate.use_flag = flag;
    return was_used;
}

uint64_t gate_count_uses(void) {
    LOCK_SCOPE(&gate.lock);
    gate_epoch++;
    if (!is_in_use() && !gate.waker.since_ns)
        return gate.uses;
    gate.uses += 2; /* one is for the next time, since this use goes on past now */
    return gate.uses - 1;
}

void gate_fail(CUresult status) {
    LOCK_SCOPE(&gate.lock);
    gate.failure = status;
    gate_epoch++;
    pthread_cond_broadcast(&gate.opened);
}

uint64_t gate_launches(void) {
    LOCK_SCOPE(&gate.lock);
    return count_launches();
}

void gate_reset_in_child(void) {
    gate.lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    gate.opened = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    gate.callers = NULL;
    gate.wakes_on_use = gate.answers_polls = gate.signals_next_use = false;
    gate.use_flag = NULL;
    gate_caller.epoch = gate_caller.poll_epoch = 0;
    gate_caller.prev = NULL;
}
