/* Memory and events that processes share. What the driver would give the program to pass on does
 * not outlast a replay. So an IPC handle, or an exported descriptor, names a process and an object,
 * and whoever opens it asks that process, over its control socket. After a resume it asks again. */
#pragma once

#include <stdatomic.h>

#define HASH_NONFATAL_OOM 1
#include <uthash.h>

#include "common/protocol/protocol.h"
#include "shim/core/blockers.h"
#include "shim/objects/object.h"

/* An allocation, a physical or an event that is exported to other processes, or imported from one.
 * It is that object's `extra`. */
struct shared {
    struct ipc_key {
        struct ipc_handle ipc_handle;
        const struct object
            *holder; /* the context or physical that imports it; NULL for an export */
    } key;
    struct object *object;
    unsigned opens;         /* of imported memory */
    CUipcEventHandle event; /* of an exported event: the driver's handle now */
    UT_hash_handle hh;
};

static inline bool ipc_is_import(const struct shared *shared) {
    return shared->key.holder != NULL;
}

#define NOT_STOPPED "it is not being stopped too; suspend, snapshot or dump a parent of both"

/* How the process answers importers. */
enum export_state {
    EXPORTS_OPEN,
    EXPORTS_LATER,  /* it is stopped, or waking */
    EXPORTS_TO_JOB, /* it has loaded, and may yet undo that */
    EXPORTS_ASLEEP,
};

/* ipc.c. The lock is for all that is declared here, and the first four need it held. */
extern struct ipc {
    pthread_mutex_t lock;
    struct shared *all;
    enum export_state export_state;
    uint64_t job;          /* of the operation under way, or 0 */
    bool imports_are_down; /* each will be asked for again before the program runs */
    uint64_t awaited;      /* the secret of a process that is being asked for an import */
    pid_t *importers;      /* those that may still hold something */
    size_t importer_count, importer_capacity;
    uint64_t imports_given; /* shows whether an importer's answer is out of date */
} ipc;

#define FOR_EACH_SHARED(shared)                                                                    \
    for (struct shared *shared = ipc.all; shared; shared = shared->hh.next)

/* Tells this process from any other that has had its pid. */
uint64_t ipc_secret(void);

struct shared *ipc_find(const struct ipc_handle *ipc_handle, const struct object *holder);

/* NULL if there is no memory. */
struct shared *ipc_new(const struct ipc_handle *ipc_handle, struct object *object, bool is_import);

void ipc_forget(struct object *object);
void ipc_set_exports(enum export_state export_state, uint64_t job);
bool ipc_has_imports(void);
void ipc_describe(struct reasons *reasons);

/* Has another process take a step. `ret_fd_list` may be NULL. OUTCOME_MISSING if it has ended. */
int ipc_ask(pid_t pid, enum step step, const struct ipc_request *asked, struct ipc_info *ret_info,
            struct fd_list *ret_fds);

/* The same, for a step whose answer is another part of the reply. */
int ipc_converse(pid_t pid, enum step step, const struct ipc_request *asked, struct reply *reply,
                 struct fd_list *ret_fds);

/* export.c */

/* Writes the handle that names this process and the object. `event` is the driver's handle, if it
 * has one. */
CUresult ipc_export(struct object *object, uint64_t id, const CUipcEventHandle *event,
                    char ret_handle[CU_IPC_HANDLE_SIZE]);

/* Gives the descriptor that does so for a physical, whose region is exportable. */
CUresult ipc_export_physical(struct object *physical, int *ret_fd);

/* Answers STEP_IPC_IMPORT. */
int ipc_answer_import(const struct ipc_request *asked, struct ipc_info *ret_info,
                      struct fd_list *ret_fds);

/* Adds the processes that have something of this one's open, and those that cannot be asked. */
int exports_list_importers(struct ranks *ranks);

/* The next four are for the engine. This refuses unless each importer has stopped with us. */
int exports_check(uint64_t job);

/* Waits until they have all let go, since one that ran on would have the old memory. */
int exports_await_release(uint64_t job);

/* In a copy, takes over the descriptor that the region was imported from, if the program has
 * exported it or has made it for that. The driver will not give another. */
int exports_keep_descriptor(struct object *region, int *fd);

/* Makes them good again after a resume. */
int exports_renew(void);

/* import.c */

/* Answers STEP_IPC_CHECK. */
int ipc_answer_check(const struct ipc_request *asked, struct ipc_info *ret_info);

/* The rest is for the engine. This refuses unless each exporter has stopped with us. */
int imports_check(uint64_t job);

int imports_tear_down(void);

/* Waits for each exporter to load, and for so long for one that is not even waking. */
int imports_renew(uint64_t job, uint64_t patience_ns, const atomic_bool *cancelled);
