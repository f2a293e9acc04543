/* How snapctl talks to the shim: fixed structs over a SOCK_SEQPACKET socket in the abstract
 * namespace. Each request gets any number of REPLY_PROGRESS, then one REPLY_DONE.
 *
 * An operation is a list of steps (step_runner.c), so that a job of several processes takes each
 * step together. PRECOPY may be left out, and MEMORY is repeated until all has been sent.
 *
 * From DETACH on, the conversation runs over a socket pair, the lifeline. CRIU leaves that out of
 * the image and gives each copy a new one, which is how a process learns that it is a copy. If the
 * lifeline breaks, the original resumes by itself, and a copy that was not yet released dies.
 *
 * A STOP that stalls fails with OUTCOME_RETRY, leaves the gate closed, and may be tried again.
 * After any other failure, hang up. Hanging up, or CONTROL_SILENCE_MS without a request between two
 * steps, ends the operation: what is unpublished is dropped, and a process that has its GPU runs.
 * But ranks that await only a TEAR_DOWN, or the RELEASE after a LOAD, all take that if any of them
 * was given it, and otherwise go back to where they began.
 */
#pragma once

#include <limits.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "common/base/failure.h"
#include "common/object_log/records.h"
#include "common/settings/parse_values.h"

#define CONTROL_VERSION 3
#define CONTROL_SILENCE_MS 10000
#define CONTROL_PHASES_MAX 24
#define CONTROL_FDS_MAX 64 /* with one message */
#define CONTROL_GPUS_MAX 64
#define CONTROL_RANKS_MAX 512
#define CONTROL_TYPES_MAX 52
#define CONTROL_THREAD_NAME "gpusnap-control" /* a process that has it listens, or soon will */

enum step {
    STEP_STATUS = 1, /* outside any operation; answered even while another client has one */
    STEP_BEGIN,      /* waits for another client's operation, then makes the quick checks */
    STEP_STOP,
    STEP_SAVE,
    STEP_PUBLISH,
    STEP_TEAR_DOWN,
    STEP_LOAD,
    STEP_RELEASE,
    STEP_PING,       /* breaks the silence while other processes work; gets no reply */
    STEP_DETACH,     /* brings the lifeline; the reply comes over that, and brings the listener */
    STEP_ATTACH,     /* brings the packs (lent_packs.h) if it can, and last the listener */
    STEP_ADOPT,      /* brings a file of the `restore --set` values, each as KEY=VALUE and a NUL */
    STEP_REPLAY,     /* makes the contexts again */
    STEP_MEMORY,     /* brings the next regions' loaded memory, by device and then address */
    STEP_NOTIFY,     /* outside any operation: how a dump that the program asked for has ended */
    STEP_IPC_IMPORT, /* outside any operation, from another process: the reply brings the memory */
    STEP_IPC_CHECK, /* likewise: refuses if it holds something of the asker's, and is not stopped */
    STEP_PRECOPY,   /* stores most of a busy program's memory while that runs */
    STEP_STATS,     /* outside any operation */
    STEP_TIES,      /* likewise, from another process: which it is tied to (shim/engine/ranks.h) */
    STEP_RANKS,     /* likewise: all of its job */
};

/* What can be ruled out for a process. The engines come first, in the order that `auto` tries. */
enum feature {
    FEATURE_REPLAY,
    FEATURE_DRIVER,
    FEATURE_MEMORY,
    FEATURE_SNAPSHOT, /* one that holds all of device memory */
    FEATURE_DUMP,     /* which falls with the first two */
    FEATURE_COUNT,
};

enum operation {
    OPERATION_SNAPSHOT = 1,
    OPERATION_SUSPEND,
    OPERATION_RESUME,
    OPERATION_ROLL_BACK,
    OPERATION_LOCK,
    OPERATION_UNLOCK,
    OPERATION_DUMP,
    OPERATION_END,
    /* These follow a dump, in the original and in each copy, and so have no BEGIN. */
    OPERATION_REATTACH,
    OPERATION_RESTORE,
};

enum cause {
    CAUSE_REQUEST, /* of snapctl, a signal or the program */
    CAUSE_IDLENESS,
    CAUSE_EVICTION,
    CAUSE_USE,
    CAUSE_KEPT_CONTEXT, /* a suspend that only ends that */
};

struct gpu_uuid {
    unsigned char bytes[16];
};

/* For the driver's restore: where each of the GPUs that it knew now is. None: where it was. */
struct gpu_moves {
    uint32_t count;
    struct {
        struct gpu_uuid from, to;
    } pairs[CONTROL_GPUS_MAX];
};

/* What a CUDA IPC handle holds, or the descriptor of exported VMM memory. */
#define IPC_HANDLE_MEMORY 0x4d70616e73757067 /* "gpusnapM" */
#define IPC_HANDLE_EVENT 0x4570616e73757067
#define IPC_HANDLE_PHYSICAL 0x5070616e73757067
struct ipc_handle {
    uint64_t kind, pid, secret, id;
};

struct ipc_request {
    struct ipc_handle ipc_handle; /* for IPC_CHECK, only the asker's secret */
    uint64_t pid, job;            /* the asker's; no job if its program is asking */
    uint64_t only_asks; /* whether it is still exported, and the exporter stopped with that job */
};

struct ipc_info {
    uint64_t size, offset, region_size;
    unsigned char event[64]; /* the driver's handle */
    uint64_t is_in_use; /* from IPC_CHECK: it would go on with what it has, and not ask again */
    uint64_t is_held;   /* from IPC_CHECK */
    uint64_t flags;     /* of a physical */
};

struct ranks {
    uint32_t count;
    int32_t pids[CONTROL_RANKS_MAX]; /* as they know themselves */
    uint64_t used_ns;                /* the last use of a GPU, by the monotonic clock */
    uint64_t dump_call_id;           /* of the program's gpusnap_dump(), while that waits */
    struct last_step {               /* from TIES: the last that it was given, other than a BEGIN */
        uint64_t job;
        uint32_t step;
        uint32_t expects_more; /* it has not lost that snapctl */
    } last_step;
};

static inline bool ranks_have(const struct ranks *ranks, pid_t pid) {
    for (uint32_t i = 0; i < ranks->count; i++)
        if (ranks->pids[i] == pid)
            return true;
    return false;
}

/* Does nothing if it is there. */
int ranks_add(struct ranks *ranks, pid_t pid);

struct save_options {
    uint8_t has_compress, has_ram; /* otherwise it takes its own setting */
    uint8_t compress;
    uint8_t shares_gpu; /* members do, so none may borrow memory that another could ask for */
    uint8_t wakes_on_use;
    uint8_t has_peers;  /* other processes take these steps too */
    uint8_t only_looks; /* a lock that is to end after STOP, and so is no failure */
    uint64_t ram_bytes;
    uint64_t launches;  /* unless 0, a RELEASE between two STOPs lets only this many through */
    uint64_t job_bytes; /* LOAD: the device memory of all the members, who share the CPUs */
    /* For what the program's side has asked for. The times are the monotonic clock's. */
    uint64_t asked_ns; /* when the signal, the call or the use came */
    uint64_t begun_ns; /* with SAVE: when all had begun, and none had been stopped */
    uint8_t cause;
    uint8_t insists; /* an eviction that a use does not call off */
};

struct request {
    uint32_t version;
    uint32_t step;
    uint64_t timeout_ms; /* bounds the waiting in BEGIN, STOP and SAVE */
    /* The rest is read by BEGIN. An empty string means the process's own setting. */
    uint64_t job; /* the same for all the processes that take these steps together, or 0 */
    uint32_t operation;
    uint32_t verify;        /* suspend: reread every chunk that is relied on */
    uint32_t closes_driver; /* suspend: also close the driver's descriptors, as a dump does */
    uint32_t locks;         /* resume: leave the gate closed, until an unlock */
    char engine[16];
    char snapshot[SNAPSHOT_ID_SIZE]; /* roll back, and ADOPT: the full id */
    char tag[SNAPSHOT_TAG_SIZE];
    /* Absolute. For a dump only a name: BEGIN brings the folder. ADOPT: what is being read. */
    char store[PATH_MAX];
    union {
        struct save_options saving;  /* BEGIN, PRECOPY, SAVE, LOAD and RELEASE */
        struct gpu_moves moves;      /* REPLAY */
        struct ipc_request ipc_info; /* IPC_IMPORT and IPC_CHECK */
        struct {
            uint64_t call_id; /* which of the program's calls asked for it */
            uint32_t outcome;
            char text[FAILURE_TEXT_MAX]; /* the snapshot's id, or the failure */
        } result;                        /* NOTIFY */
    };
};

struct process_status {
    char state[16];                  /* running, locked, suspended, lost, or what is under way */
    char engine[16];                 /* what `auto` would pick; empty if nothing can suspend it */
    char reasons[2048];              /* what rules anything out, one a line */
    uint32_t possible;               /* a bit for each of enum feature */
    char signal[16];                 /* the trigger, such as "SIGUSR2"; empty if it is off */
    char snapshot[SNAPSHOT_ID_SIZE]; /* its latest */
    char store[PATH_MAX];
    uint64_t device_bytes, pinned_bytes;
    uint64_t launches, replays;
    uint64_t objects[CONTROL_TYPES_MAX];
    uint64_t uses; /* has grown since the last answer if the GPU was used, other than by polls */
    uint64_t wakes_on_use; /* it is suspended, until its next use of the GPU */
    uint64_t idle_ms;
    char pool[POOL_NAME_SIZE];
    uint64_t ram_bytes; /* in its RAM tier */
};

/* What has happened to a process since it began, or was restored. */
#define WAKE_BOUNDS_MS                                                                             \
    { 50, 100, 250, 500, 750, 1000, 1500, 2500, 5000, 10000, 30000 }
#define WAKE_BUCKETS 12 /* the last has no bound */
struct stats {
    struct {
        uint64_t done, failed, total_ns; /* the time is of those that were done */
    } operations[OPERATION_END];
    uint64_t stored_bytes;
    uint64_t idle_sleeps, evictions; /* suspends for GPUSNAP_IDLE, and to make room in its pool */
    uint64_t wakes[WAKE_BUCKETS];    /* by how long the call that woke it waited */
    uint64_t wake_ns;                /* all those waits together */
};

/* The operation so far. */
struct report {
    uint32_t already;          /* from BEGIN: it is in the wanted state; send no more steps */
    struct snapshot_info info; /* after PUBLISH or LOAD, or when already suspended */
    char engine[16];
    uint64_t stall_ns; /* the longest that the gate was closed */
    struct gpu_need {
        struct gpu_uuid gpu;
        uint64_t device;       /* its number in the process */
        uint64_t needed_bytes; /* to bring the process back */
        uint64_t bytes; /* from BEGIN: make sure of this much, as the driver's restore is next */
    } gpu_needs[CONTROL_GPUS_MAX];
    uint32_t gpu_need_count;
    int32_t lifeline_fd, store_fd; /* from DETACH: the two that it still holds */
    uint32_t phase_count;
    struct phase {
        char name[16];
        uint64_t duration_ns;
    } phases[CONTROL_PHASES_MAX];
    /* From BEGIN. Only the snapctl of 0.1.0 reads the first and the last. */
    uint8_t takes_precopy, compress, can_wake_on_use;
    uint8_t is_wanted; /* from BEGIN, for CAUSE_USE: a use is waiting */
    uint8_t is_busy;   /* why it has not gone to sleep, which is then no failure */
};

enum reply_kind {
    REPLY_PROGRESS = 1,
    REPLY_DONE,
};

struct reply {
    uint32_t version;
    uint32_t kind;
    uint32_t outcome;
    char text[FAILURE_TEXT_MAX]; /* unless the outcome is OUTCOME_DONE */
    union {
        struct {
            uint64_t done_bytes, total_bytes;
        } progress;
        struct process_status status; /* for STEP_STATUS */
        struct stats stats;           /* for STEP_STATS */
        struct ipc_info ipc_info;     /* for STEP_IPC_IMPORT and STEP_IPC_CHECK */
        struct ranks ranks;           /* for STEP_TIES and STEP_RANKS */
        struct report report;         /* for the other steps */
    };
};

/* A dumped process speaks this for as long as its dump is kept. */
_Static_assert(sizeof(struct request) == 6488 && sizeof(struct reply) == 7800,
               "the protocol is part of a dump's format");

/* The descriptors that come with a message. */
struct fd_list {
    int fds[CONTROL_FDS_MAX];
    size_t count;
};

void fd_list_close(struct fd_list *fd_list);

/* As send() and recv(). The list may be NULL; received descriptors are then closed. */
ssize_t control_send(int socket, const void *message, size_t size, const struct fd_list *fd_list,
                     int flags);
ssize_t control_receive(int socket, void *message, size_t size, struct fd_list *ret_fd_list,
                        int flags);

/* Make a received message safe to read: its texts end, and its counts fit their arrays. */
void control_bound_request(struct request *request);
void control_bound_reply(struct reply *reply, enum step step);

/* The socket of a process, from the inode of its PID namespace and its pid in there. */
socklen_t control_address(uint64_t pid_namespace, pid_t pid, struct sockaddr_un *ret_address);

/* The line that a signalled snapshot or suspend leaves on the program's stderr. */
struct saving_text {
    char text[2 * FAILURE_TEXT_MAX];
};
struct saving_text saving_text(const struct snapshot_info *info, uint64_t duration_ns,
                               bool suspended);
