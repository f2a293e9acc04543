/* Makes room on the GPUs for a copy, as a member of serve's pool, by the pool's own rules. It
 * blocks and loads the driver, so it is for a child of serve that acts for the copy's slot. */
#pragma once

#include "tools/snapctl/client/job.h"
#include "tools/snapctl/process/gpu_state.h"

struct room_request {
    uint64_t deadline_ns;
    bool is_extra;         /* it asks only idle members to leave */
    bool is_retry;         /* after a shortage */
    uint64_t sibling_gpus; /* where its model has copies already, as in a slot */
    uint64_t free_at_most; /* by what serve's own copies hold; UINT64_MAX if that tells nothing */
};

/* A value for --device. */
struct device_list {
    char text[CONTROL_GPUS_MAX * sizeof(struct uuid_text)];
};

/* Whether it heads the queue, and will at most have to wait for idle members to leave. */
bool room_is_near(const struct room_request *request);

/* Each of these returns at the head of the pool's queue. It is a failure if the time runs out, or
 * if an extra copy does not fit. Any other goes ahead when no one is left to ask, so that its
 * restore or resume can say what is lacking. */

/* Chooses among the GPUs that the options allow. The list is empty if any will do. */
int room_make_for_dump(const struct room_request *request, const struct loader_options *options,
                       struct device_list *ret_chosen);

/* By the reports of a suspended job's members. On a shared GPU those overstate what the contexts
 * take, so all of them together count as `context_bytes` at most. */
int room_make_for_job(const struct room_request *request, const struct job *job,
                      uint64_t context_bytes);

/* For a program whose need is unknown: has all the others leave. */
int room_clear(const struct room_request *request, const char *device);
