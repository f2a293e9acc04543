/* How the members of a pool free GPU memory for each other. Those that need some wait in one queue,
 * and only its head asks others to leave, so none starves and no two wait for each other. Outside a
 * pool nothing here waits, and no one is evicted.
 *
 * Each rank of a job is a member. It is queued for all of the job's GPUs, and asks no rank of its
 * own job to leave. A job's resume takes no memory until it heads the queue, and then stays there
 * until it ends, so two jobs never each hold a part of what the other needs. */
#pragma once

#include <stdbool.h>

#include "common/base/util.h"
#include "common/pool/member_table.h"
#include "common/protocol/protocol.h"

#define EVICTION_PATIENCE_NS (100 * NS_PER_MS) /* a member is idle after so long without use */

/* How long a busy member may stay, so that swapping takes a sixth of its time at most. */
static inline uint64_t eviction_turn_ns(uint64_t swap_ns) {
    return MAX(2 * NS_PER_S, 5 * swap_ns);
}

/* What a wake asks for beyond its need, on a GPU of that size. */
static inline uint64_t eviction_headroom(uint64_t gpu_bytes) {
    return MIN(GIB, gpu_bytes / 32);
}

/* Takes or keeps a place in the queue, and returns whether that is its head. If not, it has paused.
 */
bool eviction_has_turn(void);
void eviction_leave_queue(void);

void eviction_set_ranks(const struct ranks *ranks);

/* From now on it asks only idle members to leave, and waits for no others. */
void eviction_spare_busy(void);

/* Whether no other member holds memory, on any GPU, or has just died with some. */
bool eviction_is_alone(void);

/* Whether another member is arriving, or will not soon be idle. */
bool eviction_sees_busy(void);

/* The bounds of a resume that others take too, with the same id. Ending another does nothing. */
void eviction_begin_job(uint64_t id);
void eviction_end_job(uint64_t id, bool has_failed);

/* As eviction_has_turn(), for all of them. Outside such a resume it is always true. */
bool eviction_job_takes_turn(void);

/* Renews their place in the queue, which lapses in two seconds. */
void eviction_job_keep_place(void);

enum eviction_result {
    EVICTION_NONE, /* no member has any to give */
    EVICTION_LATER,
    EVICTION_NOW, /* one has left since this thread was last told so */
};

/* For one that is short of GPU memory: works on that for a few milliseconds. */
enum eviction_result evict_for_memory(void);

/* The same for one of the program's calls, from outside the gate. Returns whether to repeat it. */
__attribute__((cold)) bool evict_for_call(void);

/* Tells the others this member's state. The times count from now, and matter while it is
 * present. */
void eviction_publish(enum member_state state, uint64_t until_idle_ns, uint64_t until_due_ns);

/* What the head of the queue asks of it. Publishing another state, but for PRESENT, answers that.
 */
enum evict_request eviction_request(void);
void eviction_decline(void);
