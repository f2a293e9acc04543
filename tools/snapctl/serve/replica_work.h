/* What children of serve do to a copy, so that serve itself never waits and never loads the driver.
 * Each takes a struct replica_order, and replies with a struct child_outcome. */
#pragma once

#include "common/pool/member_table.h"
#include "tools/snapctl/serve/child.h"
#include "tools/snapctl/serve/room.h"
#include "tools/snapctl/serve/version.h"

struct replica_order {
    const struct site *site;
    const struct model_options *options;
    struct version version;
    struct slot *slot;
    struct room_request room;
    bool is_on_trial; /* another version serves until this one has shown that it can */

    /* From the reply to its restore. */
    pid_t init;
    uint64_t context_bytes;
};

/* A restore replies with more. */
struct replica_reply {
    struct child_outcome outcome;
    pid_t init, pid;
    char id[SNAPSHOT_ID_SIZE];
    struct addresses to;
    uint64_t device_bytes, context_bytes; /* which together are what the dump needs of its GPUs */
    uint64_t lone_gpu_bytes;              /* the size of this host's GPU, if it has only one */
};

/* A success brings the socket of the copy's init, without which the copy dies, and a pidfd of that
 * init. The child may then go on pulling the dump. */
void replica_work_restore(void *order);

/* Its result if the copy is another user's, who cannot write to root's store. */
#define REPLICA_HAS_NO_STORE 1
void replica_work_suspend(void *order);
void replica_work_resume(void *order);

/* After a suspend has failed, or its child has died: sees to it that the copy has its GPU. */
void replica_work_recover(void *order);

/* Frees what a copy that has ended was suspended in. */
void replica_work_tidy(void *order);
