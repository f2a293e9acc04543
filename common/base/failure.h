/* How every layer reports an error: a negative outcome, and a sentence kept for the thread. */
#pragma once

#include <string.h>

#define FAILURE_TEXT_MAX 1024

/* These are snapctl's exit codes. */
enum outcome {
    OUTCOME_DONE = 0,
    OUTCOME_FAILED = 1,
    OUTCOME_USAGE = 2,
    OUTCOME_REFUSED = 3, /* nothing changed */
    OUTCOME_RETRY = 4,   /* timed out, or short of memory or disk */
    OUTCOME_DAMAGED = 5,
    OUTCOME_MISSING = 6, /* no such process or snapshot */
};

/* Keeps the sentence. Its arguments may include failure_text(), to add context. */
__attribute__((format(printf, 1, 2))) void failure_set(const char *format, ...);

/* Evaluates to -outcome. */
#define fail(outcome, ...) (failure_set(__VA_ARGS__), -(int)(outcome))

/* Appends ": strerror(error)", and returns whether the error is a shortage that may pass. */
__attribute__((format(printf, 2, 3))) int failure_set_errno(int error, const char *format, ...);

#define fail_errno(error, ...)                                                                     \
    (failure_set_errno(error, __VA_ARGS__) ? -(int)OUTCOME_RETRY : -(int)OUTCOME_FAILED)

#define fail_memory() fail(OUTCOME_RETRY, "out of host memory")

/* The calling thread's last sentence; valid until its next failure. */
const char *failure_text(void);

/* Runs a clean-up that may itself fail, without losing the sentence of the failure that led to it.
 */
#define KEEPING_FAILURE(statement)                                                                 \
    do {                                                                                           \
        char kept_[FAILURE_TEXT_MAX];                                                              \
        memcpy(kept_, failure_text(), sizeof kept_);                                               \
        statement;                                                                                 \
        failure_set("%s", kept_);                                                                  \
    } while (0)

/* Returns from the calling function if the call failed. */
#define TRY(call)                                                                                  \
    do {                                                                                           \
        int tried_ = (call);                                                                       \
        if (tried_ < 0)                                                                            \
            return tried_;                                                                         \
    } while (0)
