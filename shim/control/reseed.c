/* The generators' functions take locks, so a thread of ours calls them, and the program's wait in
 * the signal's handler meanwhile. One of those may hold such a lock, so none waits for long. The
 * work is then finished while the program runs.
 *
 * A signal of the program's that comes meanwhile waits, and then ends the thread's call if it would
 * have without the hold. */
#include "shim/control/reseed.h"

#include <dlfcn.h>
#include <errno.h>
#include <linux/futex.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/random.h>
#include <sys/single_threaded.h>
#include <time.h>

#include "common/base/failure.h"
#include "common/base/loaded_libraries.h"
#include "common/protocol/thread_signal.h"
#include "shim/control/reseed_python.h"
#include "shim/control/sqlite.h"
#include "shim/control/waits.h"
#include "shim/core/dynamic_section.h"
#include "shim/core/errno_cancel_guard.h"
#include "shim/core/settings.h"

#define LONG_HOLD_NS (2 * NS_PER_S)
#define SHORT_HOLD_NS (50 * NS_PER_MS) /* well over Python's switch interval */
#define RETRY_NS 50000
#define POLL_NS NS_PER_MS
#define SEED_BYTES 48
#define LOCK_IS_CONTENDED 2 /* what a thread waits on in one of glibc's locks */

/* Each holds the value of the last restore for which it is so, since a copy can be dumped too. */
static _Atomic uint64_t started;
static atomic_uint openssl_done, python_done; /* futexes, with the value's low half */

static struct timespec timespec_of(uint64_t ns) {
    return (struct timespec){(time_t)(ns / NS_PER_S), (long)(ns % NS_PER_S)};
}

static void announce(atomic_uint *stage, uint64_t value) {
    *stage = (unsigned)value;
    (void)syscall(SYS_futex, stage, FUTEX_WAKE_PRIVATE, INT32_MAX);
}

/* The main thread stays the one that the process's signals interrupt, as Python counts on. */
static bool await(atomic_uint *stage, uint64_t value, uint64_t deadline_ns, ucontext_t *context) {
    uint64_t signals = gettid() == getpid() ? wait_signals_to_claim(context) : 0;
    while (signals && *stage != (unsigned)value && monotonic_ns() < deadline_ns)
        if (wait_claim_signal(context, signals, POLL_NS))
            break;
    struct timespec deadline = timespec_of(deadline_ns);
    for (unsigned seen; (seen = *stage) != (unsigned)value;)
        if (syscall(SYS_futex, stage, FUTEX_WAIT_BITSET_PRIVATE, seen, &deadline, NULL,
                    FUTEX_BITSET_MATCH_ANY) < 0 &&
            errno != EAGAIN && errno != EINTR)
            return false;
    return true;
}

/* Start from {0}. */
struct libraries {
    struct dl_phdr_info *items;
    size_t count, capacity;
};

static bool has_generator(const struct dl_phdr_info *library) {
    return dynamic_function(library, "RAND_add") || dynamic_function(library, "Py_IsInitialized") ||
           sqlite_needs_old_identities(library);
}

static int stop_at_generator(struct dl_phdr_info *library, size_t size, void *argument) {
    (void)size, (void)argument;
    return has_generator(library);
}

static int collect_generator(struct dl_phdr_info *library, size_t size, void *argument) {
    (void)size;
    struct libraries *found = argument;
    if (!has_generator(library))
        return 0;
    TRY(array_reserve(&found->items, &found->capacity, found->count + 1, sizeof *found->items));
    found->items[found->count] = *library;
    found->items[found->count++].dlpi_name = strdup(library->dlpi_name);
    return 0;
}

/* Waits until it is fully loaded, and keeps it so. */
static bool pin(const struct dl_phdr_info *library) {
    const struct link_map *map;
    void *handle = library->dlpi_name ? dlopen(library->dlpi_name, RTLD_LAZY | RTLD_NOLOAD) : NULL;
    return handle && dlinfo(handle, RTLD_DI_LINKMAP, &map) == 0 &&
           map->l_addr == library->dlpi_addr;
}

/* This reseeds its primary generator. Each thread's own sees that at its next draw, and follows. */
static void reseed_openssl(const struct dl_phdr_info *library) {
    void (*add)(const void *, int, double) = dynamic_function(library, "RAND_add");
    int (*init)(uint64_t, const void *) = dynamic_function(library, "OPENSSL_init_crypto");
    char seed[SEED_BYTES];
    /* Starting it fails if the program has shut it down. */
    if (add && (!init || init(0, NULL)) && getrandom(seed, sizeof seed, 0) == sizeof seed)
        add(seed, sizeof seed, sizeof seed);
    explicit_bzero(seed, sizeof seed);
}

static void *reseed(void *argument) {
    uint64_t value = (uintptr_t)argument;
    struct libraries found = {0};
    (void)dl_iterate_phdr(collect_generator, &found);
    bool has_python = false;
    for (size_t i = 0; i < found.count; i++) {
        if (pin(&found.items[i])) {
            sqlite_give_old_identities(&found.items[i]);
            reseed_openssl(&found.items[i]);
            has_python = has_python || python_find(&found.items[i]);
        }
        free((void *)found.items[i].dlpi_name);
    }
    free(found.items);
    announce(&openssl_done, value);
    if (has_python)
        python_reseed(value & VALUE_IS_NEW_INSTANCE ? value : 0);
    announce(&python_done, value);
    return NULL;
}

/* A process with no generator gets no thread. */
static void start(uint64_t value) {
    if (dl_iterate_phdr(stop_at_generator, NULL)) {
        if (thread_start_detached("gpusnap-reseed", reseed, (void *)value) == 0)
            return;
        say(LEVEL_ERROR, "the copy's random generators are not reseeded: %s", failure_text());
    }
    announce(&openssl_done, value);
    announce(&python_done, value);
}

/* glibc, its loader and any other allocator. A handler cannot look them up. */
static struct dl_phdr_info locking_libraries[8];
static size_t locking_count;

static int note_if_locking(struct dl_phdr_info *library, size_t size, void *argument) {
    (void)size, (void)argument;
    if (dynamic_function(library, "calloc") || dynamic_function(library, "__tls_get_addr"))
        locking_libraries[locking_count++] = *library;
    return locking_count == COUNT_OF(locking_libraries);
}

__attribute__((constructor)) static void find_locking_libraries(void) {
    (void)dl_iterate_phdr(note_if_locking, NULL);
}

/* Whether it may be inside malloc, say, and so must not start a thread. */
static bool may_hold_libc_lock(const ucontext_t *context) {
    const greg_t *registers = context->uc_mcontext.gregs;
    if (wait_was_under_way(context))
        return (registers[REG_RAX] == SYS_futex || registers[REG_RAX] == -EINTR) &&
               (int)registers[REG_RSI] == FUTEX_WAIT_PRIVATE &&
               (int)registers[REG_RDX] == LOCK_IS_CONTENDED && registers[REG_R10] == 0;
    for (size_t i = 0; i < locking_count; i++)
        if (library_segment(&locking_libraries[i], PT_LOAD, (uintptr_t)registers[REG_RIP]))
            return true;
    return false;
}

static _Thread_local struct {
    int timer;
    uint64_t delay_ns;
} retry __attribute__((tls_model("initial-exec")));

/* The thread gets the signal again, a little further on. The delay grows, since a program that has
 * its allocator built in may never get out of it. */
static void try_again_later(uint64_t value, bool is_retry) {
    struct sigevent event = {.sigev_value.sival_ptr = (void *)value,
                             .sigev_signo = THREAD_SIGNAL,
                             .sigev_notify = SIGEV_THREAD_ID};
    event._sigev_un._tid = gettid();
    retry.delay_ns = is_retry ? retry.delay_ns + retry.delay_ns / 16 : RETRY_NS;
    if (syscall(SYS_timer_create, CLOCK_MONOTONIC, &event, &retry.timer) == 0)
        (void)syscall(SYS_timer_settime, retry.timer, 0,
                      &(struct itimerspec){.it_value = timespec_of(retry.delay_ns)}, NULL);
}

/* A thread that was running, or waiting for another, may be in the way of the work. One that was
 * waiting for the outside world is not, unless it has the GIL. Only Python's threads wait for the
 * work in Python, since whoever has the GIL may be waiting for others, such as the driver's. */
static void hold(uint64_t value, ucontext_t *context) {
    bool is_idle = wait_was_under_way(context) && context->uc_mcontext.gregs[REG_RAX] != SYS_futex;
    uint64_t deadline_ns = monotonic_ns() + (is_idle ? LONG_HOLD_NS : SHORT_HOLD_NS);
    if (await(&openssl_done, value, deadline_ns, context) && python_knows_thread())
        (void)await(&python_done, value,
                    python_thread_has_gil() ? monotonic_ns() + SHORT_HOLD_NS : deadline_ns,
                    context);
}

void reseed_on_signal(uint64_t value, bool is_retry, ucontext_t *context) {
    PRESERVE_THREAD_STATE();
    if (is_retry) {
        (void)syscall(SYS_timer_delete, retry.timer);
        wait_after_signal(context);
    }
    if (may_hold_libc_lock(context)) {
        if (!is_retry && !__libc_single_threaded)
            (void)await(&python_done, value, monotonic_ns() + SHORT_HOLD_NS, context);
        if (started != value)
            try_again_later(value, is_retry);
    } else {
        if (atomic_exchange(&started, value) != value)
            start(value);
        if (!thread_is_ours)
            hold(value, context);
    }
    wait_after_hold(context);
}
