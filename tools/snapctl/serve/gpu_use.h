/* Learns whether a copy uses the GPU. A child asks its processes and ends, so that serve never
 * waits for one of them. */
#pragma once

#include "tools/snapctl/serve/event_loop.h"

/* Start from {.channel.fd = -1}. */
struct gpu_use {
    pid_t init;           /* of the copy */
    uint64_t patience_ns; /* for how long a copy that does not answer counts as busy */

    struct watch channel;
    uint64_t asked_ns, heard_ns;
    uint64_t used_ns;     /* when a use was last seen */
    uint64_t total;       /* of the counts in the last answer */
    bool checks_queues;   /* whether the last question was about queued work too */
    bool was_busy;        /* by the last answer */
    bool is_answer_fresh; /* it came in this turn of the loop */
};

/* For each new copy. */
void gpu_use_start(struct gpu_use *use, pid_t init, uint64_t patience_ns);

/* Whether the copy has just been seen not to have used the GPU for `quiet_ns`, counted from
 * `since_ns` at the earliest. If not, call it again in each turn, and by *ret_next_ns. */
bool gpu_use_is_over(struct gpu_use *use, uint64_t since_ns, uint64_t quiet_ns,
                     uint64_t *ret_next_ns);

/* Call it before each turn of the loop. */
void gpu_use_age(struct gpu_use *use);
