/* What state the process is in, and whose turn it is to change that. */
#pragma once

#include "common/gpu/pipeline.h"
#include "common/protocol/protocol.h"
#include "shim/core/blockers.h"
#include "shim/objects/context/context.h"

/* In the order that `auto` tries them. */
enum engine {
    ENGINE_REPLAY = FEATURE_REPLAY,
    ENGINE_DRIVER = FEATURE_DRIVER,
    ENGINE_MEMORY = FEATURE_MEMORY,
};

struct stored_suspend {
    char id[SNAPSHOT_ID_SIZE], store[PATH_MAX];
};

/* What the process takes of its GPUs. */
struct footprint {
    struct gpu_share {
        struct gpu_uuid gpu;
        CUdevice device;
        uint64_t region_bytes;
        uint64_t other_bytes; /* all else on the card, other processes' too */
    } shares[DEVICES_MAX];
    size_t count;
    uint64_t checkpoint_bytes; /* what the driver's checkpoint moved to the host */
};

/* Enough free memory to bring it back: on one of them, and on all together. */
uint64_t share_bytes(const struct footprint *footprint, size_t index);
uint64_t footprint_bytes(const struct footprint *footprint);

extern struct process {
    pthread_mutex_t lock;     /* for changing the first group, which process_describe() reads */
    enum operation operation; /* under way, or 0 */
    bool suspended, locked, lost;
    bool keeps_context; /* it was evicted by `memory`, and `replay` may yet end its context */
    char latest[SNAPSHOT_ID_SIZE];
    uint64_t replays, arrivals; /* resumes: by replay, and all */
    uint64_t arrived_ns;        /* when the last one ended */

    /* The rest belongs to the task that has the turn. */
    struct snapshot *suspended_in; /* NULL while it runs, and while it is detached */
    enum engine engine;            /* of the last suspend; replay before the first */
    bool closes_driver; /* that suspend took the driver's checkpoint, whatever its engine */
    CUprocessState driver_state; /* it stays LOCKED only if the driver has failed */
    bool is_half_rebuilt;        /* a resume has failed, and so has undoing it */
    bool can_wake;               /* that suspend was made so that a use can end it */
    bool has_slept;              /* some suspend was, and so its snapshot is transient */
    struct footprint footprint;
    struct chunk_list previous;
    struct stored_suspend last_suspend;
    struct answer { /* the last snapshot or suspend that a signal or a call asked for */
        enum operation operation;
        uint64_t begun_ns;
        struct snapshot_info info;
    } answer;
} process;

/* Waits for the turn, until the deadline or until the flag is set. An operation that needs a
 * running process first wakes one that sleeps. */
int process_take_turn(enum operation operation, uint64_t deadline_ns, const atomic_bool *cancelled);
void process_end_turn(void);

void process_set_locked(bool locked);

/* Keeps tasks from running while the program exits. Taking a turn does this too. */
void process_guard_exit(void);

/* Follows each turn, once its task has closed all that it had of the store. */
void process_note_tidy(void);

/* For one who opens sockets outside any task: until process_note_tidy(), no dump goes on to CRIU.
 * Fails during a dump. */
int process_hold_off_dump(void);

/* For a dump: turns away those who wait for a turn, or lets them wait again. */
void process_turn_others_away(bool away);

/* Whether every task but the caller's is tidy. */
bool process_is_tidy(void);

/* From now on the program's CUDA calls fail. */
void process_lose(void);

/* The next two are safe at any time. */
struct process_summary {
    bool is_busy, is_exiting, is_suspended, is_checkpointed, is_lost, keeps_context;
    bool turns_others_away;
    uint64_t arrivals;
};
struct process_summary process_summary(void);

void process_describe(struct process_status *ret_status);
void process_disown_in_child(void);
