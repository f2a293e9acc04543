/* The work behind the steps of a task. Unless it says otherwise, each needs the gate closed. */
#pragma once

#include <netinet/in.h>

#include "shim/core/blockers.h"
#include "shim/engine/process_state.h"
#include "shim/engine/task.h"
#include "shim/objects/object.h"

/* begin.c: these need no closed gate. */
int task_begin(struct task *task, uint64_t deadline_ns);

/* Tells the client which engine holds the suspended process, and what room its resume needs. */
void report_suspension(struct task *task);

/* quiesce.c: closes the gate, and waits for calls and queued work. A failure reopens it. */
int quiesce(uint64_t deadline_ns);

/* preflight.c: these are safe while the program runs. */
struct preflight {
    struct reasons reasons;
    uint64_t objects[RECORD_TYPE_END];
    uint64_t device_bytes, pinned_bytes;
    uint64_t devices;    /* a set */
    CUdevice device;     /* the first of them */
    unsigned capability; /* of them all */
    bool uses_nccl;
    char peer[INET6_ADDRSTRLEN]; /* a host that may have another of its ranks, or "" */
};
int preflight_run(struct preflight *ret_preflight);

/* dma_devices.c and multi_host.c, for the survey. The first calls the second, and the third comes
 * last. */
void devices_describe(struct preflight *preflight);
void hosts_note_socket(int fd, struct preflight *preflight);
void hosts_describe(struct preflight *preflight);

/* Refuses if a snapshot would miss device memory. */
int preflight_allows_snapshot(const struct reasons *reasons);

/* engines.c */

const char *engine_name(enum engine engine);

/* The engine that the request names, or else the first that the reasons leave. */
int engine_choose(const struct reasons *reasons, const struct request *request,
                  enum engine *ret_engine);

/* A bit for each of enum means that the reasons leave. */
unsigned engines_possible(const struct reasons *reasons);

/* Refuses the task's operation if the reasons rule it out. Sets its engine, if it needs one. */
int engine_plan(struct task *task, const struct reasons *reasons);

/* Frees the GPU as the process's engine does. It goes on after a failure, to free all it can. */
int engine_give_up(void);

/* Undoes that. After a failure the process holds nothing, and may be lost. */
int engine_take_back(struct task *task, struct snapshot *snapshot);

/* driver_checkpoint.c: the driver's own checkpoint, which also closes its descriptors. While it
 * lasts, every driver call blocks. */

bool checkpoint_is_possible(void);

/* A failure changes nothing. Gives how much the process's memory grew by. */
int checkpoint_take(uint64_t *ret_bytes);

/* Does nothing unless there is one. Marks the process lost if the driver fails for good. */
int checkpoint_restore(const struct gpu_moves *moves);

/* precopy.c: needs the gate open. */
int precopy(struct task *task);

/* save.c: between them, these write everything but the snapshot's own file. For a snapshot the
 * second has work left, and is safe while the program runs. */
int save_state(struct task *task);
int save_rest(struct task *task);

/* Drops what is left. */
void save_end(struct task *task);

/* replay.c */
int tear_down_state(enum engine engine);

/* Makes all that is torn down again. If it fails, call tear_down_state(). */
int replay_state(struct task *task, struct snapshot *snapshot, enum engine engine);

/* After that has run short of memory and been torn down: whether a member of its pool has left. */
bool replay_await_departure(struct task *task);

/* As replay_state() but for the regions, and from what dump_detach() has kept. */
int replay_without_store(struct task *task, enum engine engine);

/* What follows that, once memory is loaded and mapped: the ties to other processes, and graphs. */
int replay_finish(struct task *task);

/* Gives the program its own handles and mappings back, once the regions are there. */
int replay_mappings(void);

/* Makes the object's context current on this thread, if it has one. */
int enter_context_of(struct object *object);

/* graphs.c */

#define GRAPH_TYPES (RECORD_BIT(GRAPH) | RECORD_BIT(GRAPH_EXEC))

/* Adds a reason against replay if one of them could not be built again. */
int graphs_try_rebuild(struct reasons *reasons);
int graphs_tear_down(void);

/* dump.c: the steps of a dump that follow the teardown. */
int dump_detach(struct task *task);
int dump_attach(struct task *task);
int dump_attach_or_lose(struct task *task); /* for the last chance */
int copy_adopt(struct task *task);
int copy_replay(struct task *task);
int copy_take_memory(struct task *task);
int copy_verify(struct task *task);

/* rollback.c. Sets *ret_spoiled if it fails after it has begun to change device memory. */
int roll_back(struct task *task, bool *ret_spoiled);
