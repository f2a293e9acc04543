/* Small helpers that every layer uses. */
#pragma once

#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/types.h>

#define KIB ((uint64_t)1 << 10)
#define MIB ((uint64_t)1 << 20)
#define GIB ((uint64_t)1 << 30)
#define PAGE_BYTES ((uint64_t)4096)
#define US_PER_S 1000000
#define NS_PER_MS 1000000ULL
#define NS_PER_S 1000000000ULL

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

#define COPY_TEXT(array, text) (void)snprintf(array, sizeof(array), "%s", text)

/* Code that runs for every launch is kept together, on few pages, and so is what it reads. */
#define HOT __attribute__((hot))
#define HOT_DATA __attribute__((section(".data.hot")))
#define ALWAYS_INLINE static inline __attribute__((always_inline))

/* Sanitizers call dlsym and sigaction before they are ready to run instrumented code. */
#define UNSANITIZED __attribute__((no_sanitize("address", "thread", "undefined")))

#define CLEANUP(function) __attribute__((cleanup(function)))
#define AUTO_FREE CLEANUP(free_pointed)
#define AUTO_CLOSE CLEANUP(close_pointed)

/* Hands a pointer on, leaving NULL for its cleanup function to find. */
#define TAKE(pointer)                                                                              \
    __extension__({                                                                                \
        __typeof__(pointer) taken_ = (pointer);                                                    \
        (pointer) = NULL;                                                                          \
        taken_;                                                                                    \
    })

/* Holds the mutex until the end of the enclosing block. */
#define LOCK_SCOPE(mutex)                                                                          \
    CLEANUP(unlock_pointed) __attribute__((unused)) pthread_mutex_t *held_ = lock_and_return(mutex)

static inline void free_pointed(void *pointer) {
    free(*(void **)pointer);
}

static inline pthread_mutex_t *lock_and_return(pthread_mutex_t *mutex) {
    pthread_mutex_lock(mutex);
    return mutex;
}

static inline void unlock_pointed(pthread_mutex_t **mutex) {
    pthread_mutex_unlock(*mutex);
}

static inline uint64_t round_up(uint64_t value, uint64_t step) {
    return (value + step - 1) / step * step;
}

/* Closes *fd unless it is negative, and sets it to -1. Keeps errno. */
void close_pointed(int *fd);

uint64_t monotonic_ns(void);
uint64_t thread_cpu_ns(void);
uint64_t realtime_ns(void);
struct timespec realtime_after_ms(uint64_t duration_ms); /* for timed waits */
void sleep_ns(uint64_t duration_ns);

/* Reserves space for `count` items in the malloc'ed array at *array_pointer, growing it
 * geometrically. Returns 0, or a failure that leaves the array as it was. */
int array_reserve(void *array_pointer, size_t *capacity, size_t count, size_t item_size);

/* As calloc(), in cache lines that nothing else shares, for what many threads read all the time. */
void *allocate_apart(size_t size);

/* Transfer all the bytes. Return 0 or an errno; ENODATA for a file that ends early. */
int pread_all(int fd, void *buffer, size_t size, uint64_t offset);
int pwrite_all(int fd, const void *buffer, size_t size, uint64_t offset);

/* A pidfd, or -1 with errno set. */
int pid_open(pid_t pid);

/* A zombie has. */
bool pid_has_ended(pid_t pid);

static inline bool text_starts_with(const char *text, const char *start) {
    return strncmp(text, start, strlen(start)) == 0;
}

/* Copies from this process's own memory through the kernel, so that a bad address gives false
 * instead of a fault. */
bool read_if_mapped(void *buffer, uint64_t address, size_t size);

/* A size for people, such as "1.5 GiB": printf("%s", size_text(n).text). */
struct size_text {
    char text[16];
};
struct size_text size_text(uint64_t bytes);

/* Starts a thread that takes no signals, so that none meant for the program lands on it. */
int thread_start(pthread_t *ret_thread, void *(*run)(void *), void *argument);

/* Whether the calling thread was started that way. */
extern _Thread_local bool thread_is_ours;

/* As thread_start(), for one that no one will join. It takes its name, a constant, as it starts. */
int thread_start_detached(const char *name, void *(*run)(void *), void *argument);

/* The CPUs that the calling thread may run on, within its cgroups' quota; at least 1. */
unsigned cpu_count(void);

/* How many threads to give work that divides into so many shares. */
unsigned worker_count(uint64_t shares);

/* Calls work(context, worker) once for each worker below `count`, each on its own thread, and
 * waits. Returns the first failure, whose text becomes the caller's. */
int run_parallel(unsigned count, int (*work)(void *context, unsigned worker), void *context);

/* The same for each index below `count`, shared among the threads. Each stops at its own failure.
 */
typedef int item_work(void *context, size_t index);
int run_each(size_t count, unsigned threads, item_work *work, void *context);
