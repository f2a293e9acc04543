/* Each copy has a PID namespace of its own, so that its old pids are always free. snapctl is pid 1
 * in there: it starts CRIU, collects orphans, and ends after the last process. */
#pragma once

#include "common/protocol/helper_request.h"
#include "common/store/store.h"
#include "tools/snapctl/criu/rpc.h"

struct init {
    pid_t pid;  /* 0 if there is none, or it has been let go */
    int socket; /* if it closes before init_let_go(), the copy dies */
    int handle; /* a pidfd, if an agent has started it; otherwise -1 */
};

/* What it takes along. */
struct init_surroundings {
    int mount_namespace;     /* which it enters */
    int claim;               /* which it keeps open, unless it is -1 */
    const char *store, *tag; /* for the copy's own dumps; NULL leaves the original's */
};

/* What a copy's dumps are to use in place of the settings that its original had. */
struct init_settings {
    char criu[PATH_MAX], store[PATH_MAX], tag[SNAPSHOT_TAG_SIZE];
};

/* Starts one, and in it the session's CRIU. `root` is the copy's first process, by its old pid. */
int init_start(struct init *init, struct rpc_session *session, int folder, pid_t root,
               const struct init_surroundings *surroundings);

/* In an agent's worker: waits until it has left the host's files, which CRIU must not reach. */
int init_await_confined(const struct init *init);

/* That process's pid here, once CRIU has made it. */
int init_find_root(const struct init *init, pid_t root, pid_t *ret_pid);

/* A root that was pid 1 is that again, in a namespace below the init's. This mounts its /proc. */
int init_mount_inner_proc(const struct init *init);

/* Those of the copy that the process is part of. Each may be empty, as all are outside a copy. */
struct init_settings init_settings_of(pid_t pid);

/* Refuses if CRIU is waiting to take a file lock back, which it would do for ever. */
int init_check_locks(const struct init *init);

/* Reads the wait status of that process. The socket becomes readable when it has ended. */
int init_root_status(const struct init *init);

/* From now on the copy outlives snapctl. */
void init_let_go(struct init *init);

/* Unless it was let go, kills the copy and waits until it has gone. */
void init_close(struct init *init);

/* Returns an exit code. */
int init_main(int argc, char **argv);
