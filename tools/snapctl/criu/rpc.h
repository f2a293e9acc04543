/* One dump or restore by `criu swrk`, over its RPC. criu stops at each hook until it is answered.
 * If snapctl hangs up or dies, the next hook fails, and criu lets the tree go unharmed. */
#pragma once

#include <jansson.h>

#include "tools/snapctl/base/procfs.h"
#include "tools/snapctl/base/spawn.h"

#define RPC_SESSION_INIT                                                                           \
    { .socket = -1, .log = -1, .confinement = -1 }

struct rpc_session {
    int socket;
    int log;               /* all that criu prints */
    int confinement;       /* see confinement.h */
    pid_t pid;             /* if it is our child */
    struct process target; /* of a dump */
    bool is_past_freeze;   /* the dump's next hook is its last */
    int *fds;              /* criu's own, until it has started */
    size_t fd_count, fd_capacity;
    json_t *inherited; /* for each key, the number of a descriptor of criu's */
};

/* `folder` is for the image, and for criu's work. */
int rpc_open(struct rpc_session *session, int folder);

/* For a restore: criu puts this descriptor where the image has the key. Keeps a copy of it. */
int rpc_inherit(struct rpc_session *session, const char *key, int fd);

/* For a restore after image_fit_to_user(). It must come straight after rpc_open(). */
int rpc_guard_restore(struct rpc_session *session);

/* For a restore by an agent's worker. The first must come before criu starts. The second, once the
 * folder is complete, lets any user read it. */
int rpc_confine_to_mounts(struct rpc_session *session, int mounts);
int rpc_share_folder(int folder);

/* Starts criu in the namespaces of `target`, so that the image is bound to none. Until rpc_close(),
 * a signal to stop only hangs up on it. */
int rpc_start_beside(struct rpc_session *session, const struct process *target, bool is_for_a_user);

/* For a go-between: the session's descriptors have been passed on to one, which starts criu with
 * rpc_start_criu(). That fills in the words. */
void rpc_drop_descriptors(struct rpc_session *session);
int rpc_start_criu(struct spawn how, bool is_confined, pid_t *ret_pid);

/* Each sends the request, and returns while criu starts up. */
int rpc_ask_dump(struct rpc_session *session, pid_t inner_pid, bool leave_running,
                 bool is_for_a_user, uint64_t timeout_ms);
int rpc_ask_restore(struct rpc_session *session, bool lazy);

/* A failure in one makes criu back out. */
struct hooks {
    void *context;
    /* A dump has frozen the tree. Add to the array what criu must treat as external. */
    int (*frozen)(void *context, json_t *externals);
    /* The image is complete, or the copy is. Nothing runs or ends until this has returned. */
    int (*complete)(void *context);
    /* Now and then, while criu says nothing. */
    int (*idle)(void *context);
    /* A restore has made the root's process, which has yet to open anything. */
    int (*forked)(void *context);
};

/* Answers criu until it is done. Gives the hook's failure, or else quotes criu's log. */
int rpc_serve(struct rpc_session *session, const struct hooks *hooks);

/* Hangs up, and waits until criu has backed out. Keeps failure_text(). */
void rpc_close(struct rpc_session *session);
