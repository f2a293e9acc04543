/* Which processes form a job. Two are tied if one has opened memory or an event of the other's, or
 * if both use NCCL and have a connection, as NCCL's ranks keep whatever carries their data. A job
 * is all that ties lead to, and its processes are its ranks. A tie counts only if both sides name
 * it, and one that has ended or lost its GPU state has none. */
#pragma once

#include "common/protocol/protocol.h"

/* Lists this process's job, itself first, and tells its pool. `used_ns` is the others' latest. */
int ranks_find(struct ranks *ret_ranks);

/* The same, but it waits as a task does for its turn: for a dump that may yet fail, or for a rank
 * that is ending. */
int ranks_await(struct ranks *ret_ranks);

/* Answers STEP_TIES. */
int ranks_list_ties(struct ranks *ret_ties);

/* What the other ranks may ask: how far snapctl has taken this one, and whether it has gone. */
void ranks_note_step(uint64_t job, enum step step);
void ranks_note_end(void);

/* For a rank that has lost snapctl: whether that gave the step to another. Waits until each has
 * either been given it or lost snapctl too, so that all get the same answer. */
bool ranks_were_given(uint64_t job, enum step step);

/* As evict_for_call(), once it knows which members are its own job. */
__attribute__((cold)) bool ranks_evict_for_call(void);
