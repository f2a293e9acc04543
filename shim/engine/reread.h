/* A suspend or a dump gives up the process's own copy of its memory, so it first rereads the stored
 * chunks that it will rely on. The writer sees to that; this keeps it out of the stall, and spares
 * what a resume or a restore has just checked. */
#pragma once

#include "shim/engine/pending_snapshot.h"

/* For the writer's on_reread, with a task. */
int reread_count(void *context, uint64_t bytes);

/* For a new writer. */
int reread_spare_checked(struct task *task);

/* Needs the gate open, and takes one short stop to learn what memory holds. */
int reread_ahead(struct task *task);

/* When a log has been stored, and when a resume from that one has succeeded. */
int reread_note_saved(const struct pending_snapshot *pending, const struct task *task);
void reread_note_resumed(const struct snapshot *snapshot);

/* When a copy has checked its memory. The store is empty unless snapctl has read that from one. */
void reread_note_restored(const char *id, const char *store);
