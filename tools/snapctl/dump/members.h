/* The GPU's side of a dump. A member is a process of the tree that uses the GPU. */
#pragma once

#include <jansson.h>

#include "common/store/writer.h"
#include "tools/snapctl/live/job.h"

#define AUTO_MEMBERS CLEANUP(members_close)

/* A descriptor of the library's that CRIU must treat as external. */
struct tether {
    pid_t pid;  /* as snapctl sees it */
    int fd;     /* its number in that process */
    int member; /* a socket: the lifeline of this member. -1: a folder; any will do in a copy */
};

/* Start from {.job = &job}, as operation_open() made it and with its engine chosen. */
struct members {
    struct job *job;
    struct tether *tethers;
    size_t tether_count;
    struct parking *parkings;
};

/* Asks each for its status, and refuses if one cannot be dumped. Touches nothing. Unless the job
 * names a store, chooses one, in job->request.store: the first member's, or snapctl's own if that
 * is another user's. */
int members_check(struct members *members);

/* Saves and frees their GPU state, and has them close the driver's descriptors and all of the
 * library's but the tethers. Their other threads run on. After a failure, call members_wake().
 * Their phases are then in job->members[i].reply.report. */
int members_park(struct members *members, struct store *store);

/* Adds their GPU state to a writer, which must have been made after members_park(). Fills in all of
 * `info` but the tag and the dossier; stored_bytes is what they have stored already, which the
 * caller adds to its own. Gives the dossier's "members": an array of objects with "pid" (as it
 * knows itself), "engine", "gpu" (a UUID, as nvidia-smi prints it), "log" (a blob) and
 * "needed_bytes". Does not talk to them, so it works while CRIU has them frozen. */
int members_describe(struct members *members, struct store_writer *writer,
                     struct snapshot_info *info, json_t **ret_section);

/* Leaves them as members_park() found them. Keeps failure_text() if it succeeds. */
int members_wake(struct members *members);

/* Hangs up, and deletes what only the dump needed. Any that are still parked resume by themselves.
 */
void members_close(struct members *members);
