/* One operation on this process, taken a step at a time. common/protocol/step_runner.c lists the
 * steps. One task runs at a time; its steps may come from different threads, one after another. */
#pragma once

#include "common/protocol/step_runner.h"
#include "shim/engine/process_state.h"

#define TASK_TIMEOUT_MS 30000 /* for those that the process starts itself */

/* Start from {0}, with the request filled in. */
struct task {
    struct request request;
    enum cause cause;
    bool may_be_put_off; /* whoever asks will try again, so a busy store is no failure */
    uint64_t wanted_ns;  /* when the use came */
    struct report report;
    struct progress progress;
    struct fd_list fd_list; /* what came with the step under way */

    bool begun;        /* it holds the process */
    bool stopped;      /* it has closed the gate, and the GPU is idle */
    bool is_stopping;  /* it has closed the gate, but must take STOP again */
    enum step step;    /* under way */
    enum step reached; /* the last step that took it further */
    bool is_counted;
    bool has_offered; /* its load has failed after importers may have taken its memory */
    bool is_put_off;  /* it may be, and the store was busy */
    bool has_failed;  /* in its last step but a RELEASE */
    uint64_t stopped_ns, phase_start_ns;
    uint64_t deadline_ns;        /* for the waiting in the step under way */
    uint64_t eviction_wait_ns;   /* how long its pool took to make room */
    uint64_t begun_ns, launches; /* when it got its turn, and the count then */

    char store_path[PATH_MAX];
    struct store *store;
    struct store_writer *writer;
    struct snapshot *snapshot;
    bool *held;              /* of the previous chunks: whether the store surely has each */
    struct chunk_list saved; /* all of device memory, as SAVE found it */
    struct pending_snapshot *pending; /* what SAVE has left to be written */
    struct stored_suspend unneeded;   /* its own snapshot, until that replaces the last suspend's */
    struct footprint footprint;

    /* Of a dump. */
    int folder;                /* the store's */
    struct snapshot *detached; /* its own, without descriptors */
    int packs;                 /* see lent_packs.h; -1 unless ATTACH has brought them */
    bool is_copy;
    struct object **regions;
    size_t region_count, regions_taken;
};

static inline bool task_is_dump(const struct task *task) {
    return task->request.operation == OPERATION_DUMP;
}

/* Whether the step may come next, and whether none is left. */
bool task_expects(const struct task *task, enum step step);
bool task_is_over(const struct task *task);

int task_step(struct task *task, enum step step, uint64_t timeout_ms);

/* All of its steps, for the process's own threads. */
int task_run(struct task *task);

/* What STOP and RELEASE do. */
int task_stop(struct task *task, uint64_t deadline_ns);
void task_release(struct task *task);

/* Undoes what is unfinished, and lets the next task in. An unfinished copy is killed. */
void task_end(struct task *task);

/* Then frees its memory and the packs that it has outdated, which no one need wait for. */
void task_tidy(struct task *task);

/* Adds the time since the last phase, or the start of the step, to this phase of the report. */
void task_end_phase(struct task *task, const char *name);
