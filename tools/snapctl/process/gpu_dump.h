/* The GPU's side of a dump. A member is a process of the tree that uses the GPU. */
#pragma once

#include <jansson.h>

#include "common/store/writer.h"
#include "tools/snapctl/client/reservation.h"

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

/* Adds their GPU state to a writer, which must have been made after members_park(). Fills in all of
 * `info` but the dossier. Gives the dossier's
 * "members". Does not talk to them, so it works while CRIU has them frozen. */
int members_describe(struct members *members, struct store_writer *writer,
                     struct snapshot_info *info, json_t **ret_section);

/* Gives them their GPUs back, and lets them run. */
int members_wake(struct members *members);

/* Leaves those that live as members_check() found them, and deletes what only the dump needed. */
void members_close(struct members *members);
