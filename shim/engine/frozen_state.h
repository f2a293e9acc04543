/* The program's state at one moment, held so that it can be stored while the program runs on. */
#pragma once

#include "shim/engine/driver_memory.h"
#include "shim/engine/globals.h"
#include "shim/engine/task.h"

/* Start from {0}. */
struct frozen_state {
    struct globals globals;
    struct log log;
    struct image **images; /* of each record, or NULL */
};

/* A partial snapshot holds only the memory that we back. The driver keeps the rest. */
bool freeze_logs(const struct object *object, bool partial);

/* Copies the log, and stores pinned memory, which has nowhere else to go. The gate is closed. */
int freeze_objects(struct frozen_state *frozen_state, struct task *task,
                   const struct driver_memory *driver_memory);

/* Stores the rest. */
int frozen_state_write(struct frozen_state *frozen_state, struct task *task);

/* Tells the objects where their contents now are, for a replay. The gate has stayed closed. */
void frozen_state_hand_back(const struct frozen_state *frozen_state, bool partial);

void frozen_state_free(struct frozen_state *frozen_state);
