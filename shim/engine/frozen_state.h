/* The program's state at one moment, held so that it can be stored while the program runs on. */
#pragma once

#include "shim/engine/contents.h"
#include "shim/engine/driver_memory.h"

/* Start from {0}. */
struct capture {
    struct stash stash;
    struct globals globals;
    struct log log;
    struct image **images; /* of each record, or NULL */
};

/* A partial snapshot holds only the memory that we back. The driver keeps the rest. */
bool capture_logs(const struct object *object, bool partial);

/* Copies the log, and stores pinned memory, which has nowhere else to go. The gate is closed. */
int capture_objects(struct capture *capture, struct task *task, const struct outliers *outliers);

/* Stores the rest. */
int capture_write(struct capture *capture, struct task *task);

/* Tells the objects where their contents now are, for a replay. The gate has stayed closed. */
void capture_hand_back(const struct capture *capture, bool partial);

void capture_free(struct capture *capture);
