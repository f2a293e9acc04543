/* For programs that want to choose the moment; libgpusnap works under others without this header.
 *
 * Any thread may call these, but not from a signal handler or a CUDA callback. Those that return an
 * int return GPUSNAP_DONE, or one of the other statuses with a sentence in gpusnap_error(). */
#ifndef GPUSNAP_H
#define GPUSNAP_H

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

#define GPUSNAP_API __attribute__((visibility("default")))

/* These are snapctl's exit codes. */
enum gpusnap_status {
    GPUSNAP_DONE = 0,
    GPUSNAP_FAILED = 1,
    GPUSNAP_USAGE = 2,
    GPUSNAP_REFUSED = 3, /* nothing changed */
    GPUSNAP_RETRY = 4,   /* timed out, or short of memory or disk */
    GPUSNAP_DAMAGED = 5,
    GPUSNAP_MISSING = 6
};

#define GPUSNAP_ID_SIZE 64

/* The library's version, such as "0.1.0". Looking it up with dlsym tells a program whether it runs
 * under the library. */
GPUSNAP_API const char *gpusnap_version(void);

/* Why the calling thread's last call failed; valid until its next call. */
GPUSNAP_API const char *gpusnap_error(void);

/* In a rank of a job, the calls that save, suspend or resume act on all its ranks. */

/* Saves a `gpu` snapshot of this process. A NULL tag means GPUSNAP_TAG. `ret_id` may be NULL. */
GPUSNAP_API int gpusnap_snapshot(const char *tag, char ret_id[GPUSNAP_ID_SIZE]);

/* Frees the GPU, and returns. CUDA calls then wait, until gpusnap_resume() or `snapctl resume`.
 * Repeating either is a success that changes nothing. */
GPUSNAP_API int gpusnap_suspend(void);
GPUSNAP_API int gpusnap_resume(void);

/* Waits for queued work, and then zeroes a range of one allocation of device memory. Snapshots do
 * not store zeros. What is written there later is saved as usual. */
GPUSNAP_API int gpusnap_discard(void *pointer, size_t size);

/* The original ends once the snapshot is durable, so the call returns only in copies, or fails. */
#define GPUSNAP_DUMP_EXIT 1U

struct gpusnap_dumped {
    int restored;             /* 0 in the original, and 1 in a copy */
    char id[GPUSNAP_ID_SIZE]; /* the snapshot's; empty in a copy */
};

/* Saves a `process` snapshot of this process and its descendants. Like fork(), it returns more than
 * once: here, and again in each restored copy. `ret_dumped` may be NULL. */
GPUSNAP_API int gpusnap_dump(const char *tag, unsigned flags, struct gpusnap_dumped *ret_dumped);

/* What `snapctl restore --set` gave this copy, as "KEY=VALUE" strings and then NULL; none in an
 * original. They stay valid for good. */
GPUSNAP_API const char *const *gpusnap_values(void);

/* The value of one key, or NULL. */
GPUSNAP_API const char *gpusnap_value(const char *key);

#ifdef __cplusplus
}
#endif

#endif
