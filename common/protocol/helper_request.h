/* A helper request is for work on a process that has to be done from outside it. The library starts
 * snapctl for it, with these arguments, as the child of a go-between that leads a new session and
 * ends. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* The library in a stored dump starts snapctl by this name, so it cannot change. */
#define HELPER_NAME "snapctl (on an errand)"
#define HELPER_TIMEOUT_MS 30000

/* For a signal or a call to reach the rest of the job, so that one operation answers them all. */
#define HELPER_SETTLE_MS 50

/* The name of the snapctl that is pid 1 in a copy. Dumped libraries know this one too. */
#define INIT_NAME "snapctl (init of a copy)"

enum helper_kind {
    HELPER_DUMP,
    HELPER_DUMP_EXIT,
    HELPER_RESUME,
    HELPER_SNAPSHOT,
    HELPER_SUSPEND,
    /* The idle thread's, for a job of several processes. */
    HELPER_SLEEP,
    HELPER_EVICT,
    HELPER_EVICT_EVEN_IF_BUSY,
    HELPER_WAKE,
};

static inline bool helper_dumps(enum helper_kind kind) {
    return kind == HELPER_DUMP || kind == HELPER_DUMP_EXIT;
}

/* For STEP_NOTIFY: whichever gpusnap_dump() is waiting. */
#define HELPER_ANY_DUMP_CALL UINT64_MAX

/* The places in argv. All but the name and the tag hold decimal numbers. */
enum helper_word {
    HELPER_WORD_NAME,
    HELPER_WORD_KIND,
    HELPER_WORD_PID,
    HELPER_WORD_CALL_ID, /* for STEP_NOTIFY, if the program called; otherwise 0 */
    HELPER_WORD_SIGNAL,  /* if it was signalled; otherwise 0 */
    HELPER_WORD_SENDER,  /* of the signal, or 0 if that is not known */
    HELPER_WORD_TAG,
    HELPER_WORD_ASKED_NS, /* optional: see struct save_options */
    HELPER_WORD_COUNT,
};

/* When a dump-exit leaves the process alive, snapctl queues the signal again with this value, and
 * the library lets that one through to the program. */
#define HELPER_HANDED_BACK 0x67736e70
