#include "tools/snapctl/criu/rpc.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "criu_plugin.h"
#include "tools/snapctl/base/folder_listing.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/stop_signals.h"
#include "tools/snapctl/criu/confinement.h"
#include "tools/snapctl/criu/enter_namespaces.h"
#include "tools/snapctl/criu/launcher.h"
#include "tools/snapctl/criu/log.h"
#include "tools/snapctl/criu/probe.h"
#include "tools/snapctl/criu/protobuf.h"

/* The numbers of CRIU's rpc.proto. */
enum {
    TYPE_DUMP = 1,
    TYPE_RESTORE = 2,
    TYPE_NOTIFY = 6,
    TYPE_VERSION = 10
};
enum {
    REQUEST_TYPE = 1,
    REQUEST_OPTIONS = 2,
    REQUEST_SUCCESS = 3,
    REQUEST_KEEP_OPEN = 4
};
enum {
    REPLY_TYPE = 1,
    REPLY_SUCCESS = 2,
    REPLY_NOTIFY = 5,
    NOTIFY_HOOK = 1
};
enum {
    INHERIT_KEY = 1,
    INHERIT_FD = 2
};
enum {
    OPT_IMAGES_FD = 1,
    OPT_PID = 2,
    OPT_LEAVE_RUNNING = 3,
    OPT_EXTERNAL_UNIX = 4,
    OPT_SHELL_JOB = 7,
    OPT_FILE_LOCKS = 8,
    OPT_LOG_LEVEL = 9,
    OPT_NOTIFY = 12,
    OPT_SIBLING = 26,
    OPT_INHERIT = 27,
    OPT_CGROUPS = 34,
    OPT_GHOST_LIMIT = 35,
    OPT_EXTERNAL = 37,
    OPT_TIMEOUT = 45,
    OPT_SKIP_IN_FLIGHT = 46,
    OPT_LAZY = 48,
    OPT_TCP_CLOSE = 52,
    OPT_NETWORK_LOCK = 64,
    OPT_SKIP_MODE_CHECK = 66,
    OPT_IMAGES = 68,
    OPT_LOG_TO_STDERR = 71,
};
enum {
    CGROUPS_IGNORE = 0,
    NETWORK_LOCK_SKIP = 3
};

#define IDLE_MS 500
#define REPLY_MAX 8192
#define FOLDER_PATH "/proc/self/fd/4" /* the second of criu's descriptors, after the socket */
#define PLUGIN_PATH "/proc/self/fd/5" /* the third, unless root restores its own */

__asm__(".pushsection .rodata\n"
        "criu_plugin: .incbin \"" CRIU_PLUGIN "\"\n"
        "criu_plugin_end:\n"
        ".popsection");
__attribute__((visibility("hidden"))) extern const char criu_plugin[], criu_plugin_end[];

static int keep_for_criu(struct rpc_session *session, int fd) {
    TRY(array_reserve(&session->fds, &session->fd_capacity, session->fd_count + 1, sizeof fd));
    int copy = fcntl(fd, F_DUPFD_CLOEXEC, SPAWN_FIRST_FD);
    if (copy < 0)
        return fail_errno(errno, "cannot keep a descriptor for CRIU");
    session->fds[session->fd_count++] = copy;
    return 0;
}

int rpc_open(struct rpc_session *session, int folder) {
    int ends[2];
    session->inherited = json_object();
    session->log = memfd_create("criu-log", MFD_CLOEXEC);
    if (session->log < 0 || fcntl(session->log, F_SETFL, O_APPEND) < 0 ||
        socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0)
        return fail_errno(errno, "cannot prepare to talk to CRIU");
    session->socket = ends[0];
    AUTO_CLOSE int theirs = ends[1];
    /* A request is one message, however many files it names. */
    (void)setsockopt(ends[0], SOL_SOCKET, SO_SNDBUFFORCE, &(int){16 * MIB}, sizeof(int));
    TRY(keep_for_criu(session, theirs));
    return keep_for_criu(session, folder);
}

int rpc_inherit(struct rpc_session *session, const char *key, int fd) {
    json_put(session->inherited, key, json_count(SPAWN_FIRST_FD + session->fd_count));
    return keep_for_criu(session, fd);
}

void rpc_drop_descriptors(struct rpc_session *session) {
    while (session->fd_count)
        close_pointed(&session->fds[--session->fd_count]);
}

/* Plugins are sought in our folder alone: NVIDIA's would checkpoint the GPU a second time. */
static int start_criu(struct spawn how, bool is_confined, const char *option, pid_t *ret_pid) {
    const char *const words[] = {LAUNCHER_NAME, how.path,    "--no-default-config",
                                 "--libdir",    FOLDER_PATH, "swrk",
                                 "3",           option,      NULL};
    how.words = words + !is_confined;
    if (is_confined)
        how.path = "/proc/self/exe";
    return spawn(&how, ret_pid);
}

int rpc_start_criu(struct spawn how, bool is_confined, pid_t *ret_pid) {
    return start_criu(how, is_confined, NULL, ret_pid);
}

/* If criu is gone, the next receive() says why. */
static int send_request(struct rpc_session *session, const struct protobuf *request) {
    if (send(session->socket, request->data, request->size, MSG_NOSIGNAL) < 0 && errno != EPIPE &&
        errno != ECONNRESET)
        return fail_errno(errno, "cannot send CRIU its request");
    return 0;
}

/* criu probes the kernel with children that stop themselves. If it is killed just then, they keep
 * its end of the socket open. */
static int receive(struct rpc_session *session, char buffer[REPLY_MAX], struct span *ret_reply) {
    AUTO_CLOSE int ending = session->pid ? pid_open(session->pid) : -1;
    struct pollfd fds[] = {{session->socket, POLLIN, 0}, {ending, POLLIN, 0}};
    (void)TEMP_FAILURE_RETRY(poll(fds, COUNT_OF(fds), -1));
    ssize_t size = recv(session->socket, buffer, REPLY_MAX, MSG_DONTWAIT);
    if (size <= 0) {
        TRY(stop_signals_check());
        return criu_log_explain(session->log, "CRIU ended without an answer");
    }
    *ret_reply = (struct span){buffer, (size_t)size};
    return 0;
}

/* Once it answers, any wrapper script has become criu, and that has loaded its libraries. */
static int await_start(struct rpc_session *session) {
    AUTO_PROTOBUF struct protobuf request = {0};
    protobuf_put_number(&request, REQUEST_TYPE, TYPE_VERSION);
    protobuf_put_number(&request, REQUEST_KEEP_OPEN, true);
    TRY(send_request(session, &request));
    char buffer[REPLY_MAX];
    struct span reply;
    return receive(session, buffer, &reply);
}

/* From memory, since the folder may be on a file system that runs no code. It is sealed, since any
 * user may open such a file again. */
static int offer_plugin(struct rpc_session *session) {
    AUTO_CLOSE int fd = memfd_create("criu-plugin", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    size_t size = (uintptr_t)criu_plugin_end - (uintptr_t)criu_plugin;
    int error = fd < 0 ? errno : pwrite_all(fd, criu_plugin, size, 0);
    if (error || fcntl(fd, F_ADD_SEALS, F_SEAL_WRITE | F_SEAL_SHRINK) < 0 ||
        symlinkat(PLUGIN_PATH, session->fds[1], "gpusnap.so") < 0)
        return fail_errno(error ? error : errno, "cannot give CRIU its plugin");
    return keep_for_criu(session, fd);
}

/* The order is that of confinement.h. A restore has no mounts yet, and gives -1. */
static int offer_confinement(struct rpc_session *session, int mounts) {
    struct confinement wanted = {.restores = mounts < 0};
    if (caller) {
        wanted.keeps_filters = json_array_size(caller->filters);
        wanted.credentials = caller->credentials;
    }
    session->confinement = memfd_create("criu-confinement", MFD_CLOEXEC);
    int error = session->confinement < 0
                    ? errno
                    : pwrite_all(session->confinement, &wanted, sizeof wanted, 0);
    if (error)
        return fail_errno(error, "cannot confine CRIU");
    TRY(keep_for_criu(session, session->confinement));
    TRY(keep_for_criu(session, wanted.restores ? session->confinement : mounts));
    return keep_for_criu(session, wanted.restores ? caller->cgroup_namespace : mounts);
}

int rpc_guard_restore(struct rpc_session *session) {
    TRY(offer_plugin(session));
    return caller ? offer_confinement(session, -1) : 0;
}

int rpc_confine_to_mounts(struct rpc_session *session, int mounts) {
    return dup3(mounts, session->fds[CONFINEMENT_MOUNTS_FD - SPAWN_FIRST_FD], O_CLOEXEC) < 0
               ? fail_errno(errno, "cannot confine CRIU")
               : 0;
}

int rpc_share_folder(int folder) {
    AUTO_LISTING struct listing all = listing_read(folder, ".");
    int result = fchmod(folder, 0755);
    for (int i = 0; i < all.count && result == 0; i++)
        if (all.entries[i]->d_type != DT_LNK)
            result = fchmodat(folder, all.entries[i]->d_name,
                              all.entries[i]->d_type == DT_SOCK ? 0666 : 0644, 0);
    return result < 0 ? fail_errno(errno, "cannot let CRIU read its image") : 0;
}

static int check_confined(const struct rpc_session *session) {
    bool is_applied = false;
    if (session->confinement >= 0 &&
        (pread_all(session->confinement, &is_applied, sizeof is_applied, 0) || !is_applied))
        return fail(OUTCOME_FAILED, "CRIU has not loaded the plugin that confines it");
    return 0;
}

static int confine_dump(struct rpc_session *session, pid_t target) {
    if (caller)
        return offer_confinement(session, caller_mount_namespace());
    AUTO_CLOSE int mounts = -1;
    TRY(open_trusted_namespace(target, "mnt", &mounts));
    return offer_confinement(session, mounts);
}

int rpc_start_beside(struct rpc_session *session, const struct process *target,
                     bool is_for_a_user) {
    AUTO_FREE char *path = NULL;
    TRY(criu_find(&path));
    TRY(offer_plugin(session));
    int foreign = namespaces_foreign(target->pid);
    bool is_confined = caller || foreign & CLONE_NEWNS;
    if (is_confined)
        TRY(confine_dump(session, target->pid));
    session->target = *target;
    /* Once we have gone, a service manager may kill criu outright. */
    stop_signals_defer(session->socket);
    /* For build ids, which no restore uses, it would read as root each file that the tree names. */
    const char *option = is_for_a_user ? "--file-validation=filesize" : NULL;
    TRY(start_criu((struct spawn){.path = path,
                                  .output = session->log,
                                  .fds = session->fds,
                                  .fd_count = session->fd_count,
                                  .beside = foreign ? target->pid : 0},
                   is_confined, option, &session->pid));
    rpc_drop_descriptors(session);
    foreign &= ~CLONE_NEWNS; /* the plugin sees to that */
    if (!foreign)
        return 0;
    TRY(await_start(session));
    return namespaces_enter(session->pid, target, foreign);
}

/* Connections are closed in the copy and never touched in the original, so the network needs no
 * lock. A copy belongs to the control group of whoever restores it. */
static int ask(struct rpc_session *session, unsigned type, struct protobuf *options) {
    static const unsigned always[] = {
        OPT_NOTIFY,    OPT_LOG_TO_STDERR, OPT_SHELL_JOB,      OPT_FILE_LOCKS,
        OPT_TCP_CLOSE, OPT_EXTERNAL_UNIX, OPT_SKIP_IN_FLIGHT, OPT_SKIP_MODE_CHECK,
    };
    for (size_t i = 0; i < COUNT_OF(always); i++)
        protobuf_put_number(options, always[i], true);
    protobuf_put_number(options, OPT_IMAGES_FD, (uint64_t)-1);
    protobuf_put_text(options, OPT_IMAGES, FOLDER_PATH);
    protobuf_put_number(options, OPT_LOG_LEVEL, criu_log_level());
    protobuf_put_number(options, OPT_CGROUPS, CGROUPS_IGNORE);
    protobuf_put_number(options, OPT_NETWORK_LOCK, NETWORK_LOCK_SKIP);

    AUTO_PROTOBUF struct protobuf request = {0};
    protobuf_put_number(&request, REQUEST_TYPE, type);
    protobuf_put_message(&request, REQUEST_OPTIONS, options);
    return send_request(session, &request);
}

int rpc_ask_dump(struct rpc_session *session, pid_t inner_pid, bool leave_running,
                 bool is_for_a_user, uint64_t timeout_ms) {
    AUTO_PROTOBUF struct protobuf options = {0};
    protobuf_put_number(&options, OPT_PID, (uint64_t)inner_pid);
    protobuf_put_number(&options, OPT_LEAVE_RUNNING, leave_running);
    protobuf_put_number(&options, OPT_TIMEOUT, MIN(timeout_ms / 1000 + 1, INT32_MAX));
    /* Every deleted file that we have seen is external. Another has been slipped in since, as
     * through a shared table of descriptors, and CRIU would read it as root. */
    if (is_for_a_user)
        protobuf_put_number(&options, OPT_GHOST_LIMIT, 0);
    return ask(session, TYPE_DUMP, &options);
}

int rpc_ask_restore(struct rpc_session *session, bool lazy) {
    AUTO_PROTOBUF struct protobuf options = {0};
    protobuf_put_number(&options, OPT_SIBLING, true);
    protobuf_put_number(&options, OPT_LAZY, lazy);
    const char *key;
    json_t *fd;
    json_object_foreach(session->inherited, key, fd) {
        AUTO_PROTOBUF struct protobuf entry = {0};
        protobuf_put_text(&entry, INHERIT_KEY, key);
        protobuf_put_number(&entry, INHERIT_FD, (uint64_t)json_integer_value(fd));
        protobuf_put_message(&options, OPT_INHERIT, &entry);
    }
    return ask(session, TYPE_RESTORE, &options);
}

static int run_hook(struct rpc_session *session, const struct hooks *hooks, struct span name,
                    json_t *externals) {
    AUTO_FREE char *hook = text_format("%.*s", (int)name.size, name.size ? name.data : "");
    if (strcmp(hook, "pre-dump") == 0) /* which alone comes before the plugin is loaded */
        return namespaces_enter_user(session->pid, &session->target);
    TRY(check_confined(session));
    if (strcmp(hook, "query-ext-files") == 0 && hooks->frozen) {
        session->is_past_freeze = true;
        return hooks->frozen(hooks->context, externals);
    }
    if (strcmp(hook, "setup-namespaces") == 0 && hooks->forked)
        return hooks->forked(hooks->context);
    if (strcmp(hook, "post-dump") == 0 || strcmp(hook, "post-restore") == 0)
        return hooks->complete(hooks->context);
    return 0;
}

static int answer_hook(struct rpc_session *session, const struct hooks *hooks, struct span notice) {
    AUTO_JSON json_t *externals = json_array();
    TRY(run_hook(session, hooks, protobuf_find(notice, NOTIFY_HOOK).bytes, externals));

    AUTO_PROTOBUF struct protobuf options = {0}, request = {0};
    protobuf_put_number(&options, OPT_IMAGES_FD, (uint64_t)-1); /* a required field */
    for (size_t i = 0; i < json_array_size(externals); i++)
        protobuf_put_text(&options, OPT_EXTERNAL, json_string_value(json_array_get(externals, i)));
    protobuf_put_number(&request, REQUEST_TYPE, TYPE_NOTIFY);
    protobuf_put_message(&request, REQUEST_OPTIONS, &options);
    protobuf_put_number(&request, REQUEST_SUCCESS, true);
    return send_request(session, &request);
}

int rpc_serve(struct rpc_session *session, const struct hooks *hooks) {
    for (;;) {
        char buffer[REPLY_MAX];
        struct span reply = {0};
        while (hooks->idle && poll(&(struct pollfd){session->socket, POLLIN, 0}, 1, IDLE_MS) == 0)
            TRY(hooks->idle(hooks->context));
        TRY(receive(session, buffer, &reply));
        if (!protobuf_find(reply, REPLY_SUCCESS).number)
            return criu_log_explain(session->log, "CRIU failed");
        if (protobuf_find(reply, REPLY_TYPE).number != TYPE_NOTIFY)
            return 0;
        TRY(answer_hook(session, hooks, protobuf_find(reply, REPLY_NOTIFY).bytes));
    }
}

void rpc_close(struct rpc_session *session) {
    rpc_drop_descriptors(session);
    (void)shutdown(session->socket, SHUT_RDWR);
    /* It would see the hang-up only when the image is complete. Now its next write fails. */
    if (session->pid && session->is_past_freeze)
        (void)prlimit(session->pid, RLIMIT_FSIZE, &(struct rlimit){0}, NULL);
    if (session->pid) {
        (void)TEMP_FAILURE_RETRY(
            waitid(P_PID, (id_t)session->pid, &(siginfo_t){0}, WEXITED | WNOWAIT));
        (void)kill(-session->pid, SIGCONT); /* for such children, which then end */
        (void)waitpid(session->pid, NULL, 0);
    }
    if (session->target.pid)
        stop_signals_allow();
    close_pointed(&session->socket);
    criu_log_show(session->log);
    close_pointed(&session->log);
    close_pointed(&session->confinement);
    free(session->fds);
    json_decref(session->inherited);
    *session = (struct rpc_session)RPC_SESSION_INIT;
}
