/* The program's state at one moment, held so that it can be stored while the program runs on. */
#pragma once

#include "shim/engine/globals.h"
#include "shim/engine/managed_and_arrays.h"
#include "shim/engine/operation_task.h"

/* Start from {0}. */
struct pending_snapshot {
    struct globals globals;
    struct log log;
    struct image **images; /* of each record, or NULL */
};

/* A partial snapshot holds only the memory that we back. The driver keeps the rest. */
bool freeze_logs(const struct object *object, bool partial);

/* Copies the log, and stores pinned memory, which has nowhere else to go. The gate is closed. */
int freeze_objects(struct pending_snapshot *pending, struct task *task,
                   const struct managed_and_arrays *blocks);

/* Stores the rest. */
int pending_snapshot_write(struct pending_snapshot *pending, struct task *task);

/* Tells the objects where their contents now are, for a replay. The gate has stayed closed. */
void pending_snapshot_hand_back(const struct pending_snapshot *pending, bool partial);

void pending_snapshot_free(struct pending_snapshot *pending);
