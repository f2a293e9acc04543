/* The work behind the steps of a task. Unless it says otherwise, each needs the gate closed. */
#pragma once

#include "shim/engine/task.h"
#include "shim/objects/object.h"
#include "shim/objects/obstacles.h"

/* quiesce.c: closes the gate, and waits for calls and queued work. A failure reopens it. */
int quiesce(uint64_t deadline_ns);

/* survey.c: these are safe while the program runs. */
struct survey {
    struct reasons reasons;
    uint64_t objects[RECORD_TYPE_END];
    uint64_t device_bytes, pinned_bytes;
    CUdevice device;
    unsigned capability;
};
int survey_take(struct survey *ret_survey);

/* The same, followed by survey_allows(). */
int survey_for(enum operation operation, struct survey *ret_survey);

/* Refuses an operation that the reasons rule out. */
int survey_allows(const struct reasons *reasons, enum operation operation);

/* save.c: writes everything but the snapshot's own file. */
int save_state(struct task *task, const struct chunk_list *previous);

/* replay.c */
int tear_down_state(void);

/* Makes all that is torn down again. If it fails, call tear_down_state(). */
int replay_state(struct task *task, struct snapshot *snapshot);

/* Makes the object's context current on this thread, if it has one. */
int enter_context_of(struct object *object);

/* Opens a workspace in the first active context, if there is one; otherwise leaves it empty. */
int open_workspace(struct workspace *workspace);

/* rollback.c. Sets *ret_spoiled if it fails after it has begun to change device memory. */
int roll_back(struct task *task, bool *ret_spoiled);
