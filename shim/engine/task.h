/* One operation on this process, taken a step at a time. common/control/protocol.h lists the steps.
 * One task runs at a time; its steps may come from different threads, one after another. */
#pragma once

#include "common/control/protocol.h"
#include "common/gpu/pipeline.h"

struct stored_suspend {
    char id[SNAPSHOT_ID_SIZE], store[PATH_MAX];
};

/* Start from {0}, with the request filled in. */
struct task {
    struct request request;
    struct report report;
    struct progress progress;

    bool begun;        /* it holds the process */
    bool stopped;      /* it has closed the gate */
    enum step step;    /* under way */
    enum step reached; /* the last step that took it further */
    uint64_t stopped_ns, phase_start_ns;

    char store_path[PATH_MAX];
    struct store *store;
    struct store_writer *writer;
    struct snapshot *snapshot;
    struct chunk_list saved;        /* all of device memory, as SAVE found it */
    struct stored_suspend unneeded; /* its own snapshot, until that replaces the last suspend's */
};

int task_step(struct task *task, enum step step, uint64_t timeout_ms);

/* Undoes what is unfinished, and lets the next task in. */
void task_end(struct task *task);

/* Then frees its memory and the packs that it has outdated, which no one need wait for. */
void task_tidy(struct task *task);

/* Adds the time since the last phase, or the start of the step, to this phase of the report. */
void task_end_phase(struct task *task, const char *name);

/* Safe at any time. */
void process_describe(struct process_status *ret_status);
void process_disown_in_child(void);

/* Rebuilds a snapshot, named as "ID:STORE", in a process that has only just called cuInit. */
int restore_into_new_process(const char *setting);
