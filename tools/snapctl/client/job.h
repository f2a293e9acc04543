/* Takes a set of processes through the steps of common/protocol/protocol.h together. */
#pragma once

#include <jansson.h>

#include "common/protocol/protocol.h"
#include "tools/snapctl/base/procfs.h"

struct member {
    struct process process;
    int fd;               /* -1 once it takes no more steps */
    bool has_own_pid;     /* false for a copy, whose `process` is the original's */
    bool has_its_ranks;   /* they have all been added */
    bool working;         /* its answer is awaited */
    uint64_t heard_ns;    /* when it last spoke, or was given a step */
    uint64_t advanced_ns; /* when done_bytes last changed, or it was given a step */
    uint64_t done_bytes, total_bytes;
    enum step reached;       /* the last step that it completed */
    struct reply reply;      /* the last answer; made up here if it went silent or away */
    struct fd_list outgoing; /* goes with the next step, and is then closed */
    struct fd_list incoming; /* came with an answer */
};

struct job {
    struct member *members; /* in pid order */
    size_t count, capacity;
    uint64_t timeout_ms;
    uint64_t start_ns, deadline_ns;
    uint64_t pinged_ns;
    struct request request; /* what BEGIN will say */
};

static inline struct member *job_end(const struct job *job) {
    return job->members + job->count;
}

/* An empty job, whose time for waiting starts now. */
struct job job_new(uint64_t timeout_ms);
void job_free(struct job *job);

/* Adds the process if it has a control socket. Waits for one that a dump has taken away. */
int job_add(struct job *job, const struct process *process);

/* Adds a process that is reached by this socket, which it takes over. */
int job_add_connected(struct job *job, const struct process *process, int fd);

/* Adds the process and its descendants, once a restore of them is done. Fails, saying why, if none
 * has a control socket. */
int job_add_tree(struct job *job, pid_t pid);

bool job_has_member(const struct job *job, pid_t pid);

/* What is left of the time for waiting. */
uint64_t job_left_ms(const struct job *job);

/* Sends a step to every connected member, or to `only`, and waits for them all. Returns the first
 * failure, but any other ahead of an OUTCOME_RETRY. A member that goes silent is disconnected. */
int job_step(struct job *job, struct member *only, enum step step, uint64_t timeout_ms);

/* The two halves of that. */
void job_post(struct job *job, struct member *only, enum step step, uint64_t timeout_ms);
int job_await(struct job *job, enum step step);

/* Asks each member for its status. Drops those that have ended meanwhile, and fails if all have. */
int job_ask_status(struct job *job);

/* Adds every process that the caller may control, and asks each for its status. The state of one
 * that gives none is "unknown". */
int job_ask_everyone(struct job *job);

/* Adds each phase of the members' reports, at its longest, to an object of names and seconds. */
void job_add_phases(const struct job *job, json_t *phases);

/* Hangs up, and gives each member a moment to undo what it had begun. Keeps failure_text(). */
void job_abandon(struct job *job);
