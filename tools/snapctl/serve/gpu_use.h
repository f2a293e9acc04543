/* Learns whether a copy uses the GPU. A child asks its processes and ends, so that serve never
 * waits for one of them. */
#pragma once

#include "tools/snapctl/serve/child.h"

struct gpu_use {
    pid_t init;           /* of the copy */
    uint64_t patience_ns; /* for how long a copy that does not answer counts as busy */

    struct child asker;
    uint64_t asked_ns, heard_ns, interrupted_ns;
    uint64_t used_ns;      /* when a use was last seen */
    uint64_t worked_ns;    /* and one that no traffic explains; or 0 */
    uint64_t total;        /* of the counts in the last answer */
    bool checks_queues;    /* whether the last question was about queued work too */
    bool was_busy;         /* by the last answer */
    bool is_working;       /* likewise, with no byte moved since the answer before */
    bool wants_gpu;        /* it is suspended, and a call waits; or someone has resumed it */
    bool is_suspended;     /* as far as serve knows */
    bool is_after_traffic; /* so the last question says nothing of work of its own */
    bool is_answer_fresh;  /* it came in this turn of the loop */
};

/* The timer rings after each answer. */
void gpu_use_open(struct gpu_use *use, struct timer *timer, uint64_t patience_ns);

/* Drops the question that is under way, and what the last answer said of the present. Call it when
 * the copy is about to change its state. */
void gpu_use_interrupt(struct gpu_use *use);

/* Whether the copy has just been seen not to have used the GPU for `quiet_ns`, counted from
 * `since_ns` at the earliest. If not, call it again in each turn, and by *ret_next_ns. */
bool gpu_use_is_over(struct gpu_use *use, uint64_t since_ns, uint64_t quiet_ns,
                     uint64_t *ret_next_ns);

/* Call it at the end of each turn. */
void gpu_use_age(struct gpu_use *use);
