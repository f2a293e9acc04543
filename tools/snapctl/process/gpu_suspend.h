/* Takes a tree's members, the processes that use the GPU, off the GPU for a dump, and back. */
#pragma once

#include "tools/snapctl/base/tmpdir.h"
#include "tools/snapctl/client/gpu_reservation.h"
#include "tools/snapctl/snapshot/open.h"

/* What snapctl holds for a member while that is off the GPU. */
struct parking {
    bool was_suspended;
    /* Another user's process may not write to our store, so it gets one of its own inside it. */
    struct tmpdir staging;
    int folder;
    int lock; /* keeps other dumps waiting */
    struct stored stored;
};

/* Start from {.job = job_new(...)}, with the request's store, tag and engine filled in if given. */
struct members {
    struct job job;
    struct store *store;
    struct parking *parkings;       /* for each member */
    struct reservation reservation; /* keeps their GPU memory for them while they are parked */
    bool parked;
};

/* Finds them, and refuses if one cannot be dumped. Touches nothing. Unless the request names a
 * store, chooses one: the first member's, or snapctl's own if that is another user's or in a
 * container. Opens the store. */
int members_check(struct members *members, pid_t root);

/* Resumes those that are suspended, until members_close(). */
int members_resume(struct members *members);

/* Saves and frees their GPU state, and has them close the driver's descriptors and all of the
 * library's but two, which their reports name. Their other threads run on. */
int members_park(struct members *members);

/* Gives them their GPUs back, and lets them run. */
int members_wake(struct members *members);

/* Leaves those that live as members_check() found them, and deletes what only the dump needed. */
void members_close(struct members *members);
