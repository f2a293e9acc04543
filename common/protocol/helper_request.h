/* An errand is work on a process that has to be done from outside it. The library starts snapctl
 * for it, with these arguments, as the child of a go-between that leads a new session and ends. */
#pragma once

#define ERRAND_NAME "snapctl (on an errand)"
#define ERRAND_TIMEOUT_MS 30000

enum errand_kind {
    ERRAND_DUMP,
    ERRAND_DUMP_EXIT,
    ERRAND_RESUME,
    ERRAND_SNAPSHOT,
    ERRAND_SUSPEND,
};

/* The places in argv. Those between the name and the tag hold decimal numbers. */
enum errand_word {
    ERRAND_WORD_NAME,
    ERRAND_WORD_KIND,
    ERRAND_WORD_PID,
    ERRAND_WORD_TICKET, /* for STEP_TELL, if the program called; otherwise 0 */
    ERRAND_WORD_SIGNAL, /* if it was signalled; otherwise 0 */
    ERRAND_WORD_SENDER, /* of the signal, or 0 if that is not known */
    ERRAND_WORD_TAG,
    ERRAND_WORD_COUNT,
};

/* When a dump-exit leaves the process alive, snapctl queues the signal again with this value, and
 * the library lets that one through to the program. */
#define ERRAND_HANDED_BACK 0x67736e70
