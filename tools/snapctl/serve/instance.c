#include "tools/snapctl/serve/instance.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/protocol/protocol.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/spawn.h"
#include "tools/snapctl/criu/probe.h"
#include "tools/snapctl/process/restore.h"
#include "tools/snapctl/snapshot/metadata.h"
#include "tools/snapctl/snapshot/open.h"

#define CHANNEL_FD 3 /* in the child */

/* From the child. A success brings the init's socket. */
struct restore_result {
    int result;
    pid_t init, pid;
    char id[SNAPSHOT_ID_SIZE];
    char text[FAILURE_TEXT_MAX];
};

static int find_newest(const struct instance *instance, struct snapshot_info *ret_info) {
    return instance->follows_name ? metadata_find_named(instance->store, instance->name, ret_info)
                                  : stored_find(instance->store, instance->id, ret_info);
}

int instance_open(struct instance *instance) {
    struct snapshot_info info = instance->pushed;
    if (instance->source)
        instance->follows_name =
            strcmp(instance->name, "latest") == 0 || strcmp(instance->name, info.tag) == 0;
    else
        instance->follows_name =
            *instance->name && metadata_find_named(instance->store, instance->name, &info) == 0;
    if (!instance->follows_name && !instance->source)
        TRY(stored_find(instance->store, instance->name, &info));
    if (info.kind != SNAPSHOT_PROCESS)
        return fail(OUTCOME_USAGE,
                    "snapshot %s holds GPU state, and no process to start; serve takes what "
                    "`snapctl dump` has saved",
                    info.id);
    COPY_TEXT(instance->id, info.id);
    /* So that the init, once the child has ended, keeps its pid until we have collected it. */
    return prctl(PR_SET_CHILD_SUBREAPER, 1) < 0 ? fail_errno(errno, "cannot adopt copies") : 0;
}

int instance_check(const struct instance *instance) {
    CLEANUP(store_close_pointed) struct store *store = NULL;
    char version[32];
    TRY(addresses_check_free(instance->addresses));
    TRY(criu_probe(version));
    return restore_open_store(instance->store, &store);
}

/* A client that serve closes must not stay open here. The copy gets these standard streams. */
static int keep_only(int channel) {
    int nothing = -1;
    if (dup2(channel, CHANNEL_FD) == CHANNEL_FD) {
        closefrom(CHANNEL_FD + 1);
        nothing = open("/dev/null", O_RDONLY | O_CLOEXEC);
    }
    if (nothing < 0 || dup2(nothing, STDIN_FILENO) < 0 ||
        fcntl(CHANNEL_FD, F_SETFD, FD_CLOEXEC) < 0 ||
        (output_is_json() && dup2(STDERR_FILENO, STDOUT_FILENO) < 0))
        return fail_errno(errno, "cannot set up the descriptors of a restore");
    close_pointed(&nothing);
    return 0;
}

static int restore_newest(const struct instance *instance, struct copy *copy) {
    struct snapshot_info info;
    /* Or the clients would be passed to a stranger. */
    TRY(addresses_check_free(instance->addresses));
    int found = find_newest(instance, &info);
    if (instance->source && (found < 0 || info.created_ns < instance->pushed.created_ns)) {
        copy->source = instance->source;
        int result =
            restore_copy(instance->store, instance->pushed.id, instance->options, true, copy);
        if (result == 0)
            return 0;
        /* Now, since serve kills us once it hears of a failure. */
        KEEPING_FAILURE(copy->source->finish(copy->source));
        if (found < 0 || *copy->info.id) /* which is set once the remote has answered */
            return result;
        print_warning("going on without the remote: %s", failure_text());
        copy->source = NULL;
    }
    TRY(found);
    return restore_copy(instance->store, info.id, instance->options, true, copy);
}

/* SIGINT and SIGTERM stay blocked, so that those who wait are still served. */
static _Noreturn void run_restorer(const struct instance *instance, int channel) {
    struct copy copy = COPY_INIT;
    struct restore_result reply = {.result = keep_only(channel)};
    if (reply.result == 0)
        reply.result = restore_newest(instance, &copy);
    reply.init = copy.init.pid;
    reply.pid = copy.pid;
    COPY_TEXT(reply.id, copy.info.id);
    COPY_TEXT(reply.text, failure_text());
    struct fd_list fd_list = {{copy.init.socket}, reply.result == 0};
    (void)control_send(CHANNEL_FD, &reply, sizeof reply, &fd_list, 0);
    if (copy.source)
        copy.source->finish(copy.source);
    _exit(0);
}

int instance_restore(struct instance *instance) {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0)
        return fail_errno(errno, "cannot start a restore");
    (void)fflush(stdout);
    pid_t child = spawn_fork();
    if (child == 0)
        run_restorer(instance, ends[1]);
    close_pointed(&ends[1]);
    if (child < 0) {
        close_pointed(&ends[0]);
        return fail_errno(-child, "cannot start a restore");
    }
    instance->restorer = child;
    instance->phase = INSTANCE_RESTORING;
    instance->channel.fd = ends[0];
    watch_for(&instance->channel, EPOLLIN);
    return 0;
}

static int read_restorer(struct instance *instance) {
    struct restore_result reply;
    CLEANUP(fd_list_close) struct fd_list fd_list = {0};
    if (control_receive(instance->channel.fd, &reply, sizeof reply, &fd_list, 0) != sizeof reply)
        return fail(OUTCOME_FAILED, "the process that was restoring it was killed, or crashed");
    if (reply.result < 0)
        return fail(-reply.result, "%s", reply.text);
    instance->init = reply.init;
    if (!fd_list.count)
        return fail(OUTCOME_RETRY, "no descriptor is free to hold the copy by");
    watch_close(&instance->channel);
    instance->channel.fd = fd_list.fds[--fd_list.count];
    watch_for(&instance->channel, EPOLLIN);
    instance->phase = INSTANCE_RUNNING;
    instance->pid = reply.pid;
    COPY_TEXT(instance->id, reply.id);
    return 0;
}

static int read_init(const struct instance *instance) {
    int status = init_root_status(&(struct init){.socket = instance->channel.fd});
    if (WIFEXITED(status))
        return fail(OUTCOME_FAILED, "process %d exited with status %d", instance->pid,
                    WEXITSTATUS(status));
    return fail(OUTCOME_FAILED, "process %d was ended by signal %d (%s)", instance->pid,
                WTERMSIG(status), strsignal(WTERMSIG(status)));
}

int instance_read(struct instance *instance) {
    int result =
        instance->phase == INSTANCE_RESTORING ? read_restorer(instance) : read_init(instance);
    if (result < 0)
        instance_end(instance);
    instance_collect(instance);
    return result;
}

/* The init takes its whole namespace with it, and is the last to go. */
void instance_end(struct instance *instance) {
    if (instance->init)
        (void)kill(instance->init, SIGKILL);
    if (instance->restorer)
        (void)kill(instance->restorer, SIGKILL);
    watch_close(&instance->channel);
    instance->pid = 0;
    instance->phase = INSTANCE_ENDING;
    instance_collect(instance);
}

void instance_collect(struct instance *instance) {
    if (instance->phase == INSTANCE_RESTORING)
        return; /* we would not yet know the init if we met it */
    for (pid_t pid; (pid = waitpid(-1, NULL, WNOHANG)) > 0;) {
        if (pid == instance->restorer)
            instance->restorer = 0;
        if (pid == instance->init)
            instance->init = 0;
    }
    if (instance->phase == INSTANCE_ENDING && !instance->restorer && !instance->init)
        instance->phase = INSTANCE_DOWN;
}
