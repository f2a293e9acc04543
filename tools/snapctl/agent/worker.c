#include "tools/snapctl/agent/worker.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/settings/parse_values.h"
#include "common/store/names.h"
#include "tools/snapctl/agent/remote_copy.h"
#include "tools/snapctl/agent/request.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/preload.h"
#include "tools/snapctl/base/progress.h"
#include "tools/snapctl/gpu/io_path.h"
#include "tools/snapctl/process/dump.h"
#include "tools/snapctl/process/restore.h"
#include "tools/snapctl/snapshot/metadata.h"

#define REQUEST_PATIENCE_MS 5000
#define QUOTA_CHECK_MS 250
#define WARNINGS_MAX (64 * KIB)

static struct {
    int connection, log;
    struct peer peer;
    struct account account;
    struct agent_request request;
    json_t *answer;
    struct fd_list answer_fds;
} worker;

/* Root writes nothing to a descriptor of the caller's, which might judge by who writes. So what
 * we print goes along with each message. It never waits for a caller that does not read. */
static void send_message(json_t *message, const struct fd_list *fds) {
    AUTO_JSON json_t *owned = message;
    AUTO_FREE char *warnings = allocate(WARNINGS_MAX + 1, 1);
    if (pread(STDERR_FILENO, warnings, WARNINGS_MAX, 0) > 0 && ftruncate(STDERR_FILENO, 0) == 0)
        json_put(owned, "warnings", path_json(warnings));
    AUTO_FREE char *text = must(json_dumps(owned, JSON_COMPACT));
    (void)setsockopt(worker.connection, SOL_SOCKET, SO_SNDBUFFORCE, &(int){4 * MIB}, sizeof(int));
    (void)control_send(worker.connection, text, strlen(text), fds, MSG_DONTWAIT);
}

static void send_answer(int result) {
    json_put(worker.answer, "outcome", json_integer(-result));
    if (result < 0)
        json_put(worker.answer, "error", path_json(failure_text()));
    send_message(TAKE(worker.answer), result < 0 ? NULL : &worker.answer_fds);
}

/* A line for the administrator. */
static void note(const char *what, int result) {
    AUTO_FREE char *line = text_one_line(result < 0 ? failure_text() : "done");
    AUTO_FREE char *printable = text_printable(line);
    (void)dprintf(worker.log, "%s: %s: %s\n", worker.account.owner, what, printable);
}

static bool await_caller(uint64_t timeout_ms) {
    return poll(&(struct pollfd){worker.connection, POLLIN, 0}, 1, (int)timeout_ms) > 0;
}

static int receive_request(void) {
    AUTO_FREE char *bytes = allocate(AGENT_REQUEST_MAX, 1);
    struct fd_list fds = {0};
    ssize_t size = await_caller(REQUEST_PATIENCE_MS)
                       ? control_receive(worker.connection, bytes, AGENT_REQUEST_MAX, &fds, 0)
                       : -1;
    if (size < 0)
        return fail(OUTCOME_RETRY, "timed out: the agent got no request");
    TRY(agent_request_parse(bytes, (size_t)size, &worker.request));
    output_start(worker.request.is_json);
    if (fds.count != AGENT_FD_COUNT)
        return fail(OUTCOME_USAGE, "the request to the agent lacks its descriptors");
    memcpy(worker.peer.caller.streams, fds.fds + AGENT_FD_STREAMS,
           sizeof worker.peer.caller.streams);
    TRY(peer_confirm(&worker.peer, fds.fds[AGENT_FD_CALLER]));
    return peer_read_sandbox(&worker.peer);
}

static int check_quota(void) {
    return account_check_quota(&worker.account);
}

static int dump(void) {
    const struct agent_request *request = &worker.request;
    AUTO_FREE char(*includes)[PATH_MAX] = allocate(request->includes.count, PATH_MAX);
    struct dump_options options = {
        .root = (pid_t)request->pid,
        .request.saving = {.has_compress = request->compress != 0,
                           .compress = (uint8_t)(request->compress - 1)},
        .leave_running = request->leave_running,
        .by_signal = request->by_signal,
        .ready_port = (uint16_t)request->ready_port,
        .timeout_ms = request->timeout_ms,
        .includes = includes,
        .include_count = request->includes.count,
    };
    COPY_TEXT(options.request.store, worker.account.store);
    COPY_TEXT(options.request.tag, request->tag ?: "");
    COPY_TEXT(options.request.engine, request->engine ?: "");
    for (size_t i = 0; i < request->includes.count; i++)
        COPY_TEXT(includes[i], request->includes.items[i]);
    if (request->keep)
        TRY(preload_set_variable("GPUSNAP_KEEP", number_text(request->keep).text));
    struct dumped dumped = {.phases = json_object()};
    json_put(worker.answer, "phases", dumped.phases);
    TRY(dump_tree(&options, &dumped));
    json_put(worker.answer, "id", json_string(dumped.info.id));
    json_put(worker.answer, "pid", json_integer(dumped.root));
    return 0;
}

static int ask_to_confirm(void *unused) {
    (void)unused;
    send_message(json_pack("{sb}", "confirm", true), NULL);
    if (await_caller(worker.request.timeout_ms) && recv(worker.connection, &(char){0}, 1, 0) == 1)
        return 0;
    return fail(OUTCOME_RETRY, "the caller has not confirmed the restore");
}

/* The copy dies with the init's socket, until the caller, who gets that, lets it go. */
static int restore(void) {
    const struct agent_request *request = &worker.request;
    struct loader_options options = {
        .device = request->device,
        .values = request->values.items,
        .value_count = request->values.count,
        .ports = request->ports.items,
        .port_count = request->ports.count,
        .timeout_ms = request->timeout_ms,
        .is_new_instance = request->is_new_instance,
        .dump_tag = request->tag,
    };
    static struct copy copy = COPY_INIT;
    copy.confirm = request->confirms ? ask_to_confirm : NULL;
    TRY(preload_set_variable("CUDA_VISIBLE_DEVICES", request->visible));
    TRY(preload_set_variable("XDG_STATE_HOME", request->state ?: "/var/tmp"));
    TRY(io_path_find_reading(NULL, &options.reading));
    TRY(restore_copy(worker.account.store, request->id, options, request->foreground, &copy));
    json_decref(worker.answer);
    worker.answer =
        must(json_pack("{si si so* so so sO so}", "pid", copy.pid, "init", copy.init.pid, "output",
                       copy.output ? path_json(copy.output) : NULL, "io", json_text(copy.io_path),
                       "cufile_bytes", json_count(copy.cufile_bytes), "phases", copy.phases,
                       "listeners", listener_addresses_pack(&copy.listeners)));
    worker.answer_fds = (struct fd_list){{copy.init.socket, pid_open(copy.init.pid)}, 2};
    return 0;
}

static int work_beside_caller(void) {
    struct caller *whom = &worker.peer.caller;
    COPY_TEXT(whom->images, worker.account.folder);
    (void)snprintf(whom->turn, sizeof whom->turn, "%s/turn", worker.account.folder);
    whom->check_quota = check_quota;
    (void)signal(SIGINT, SIG_DFL);
    TRY(peer_join(&worker.peer));
    TRY(caller_adopt(whom));
    return worker.request.command == AGENT_DUMP ? dump() : restore();
}

/* SIGINT has the child back out, as it has root's snapctl. Fails if that was for the quota. */
static int watch_child(pid_t child) {
    AUTO_CLOSE int ending = pid_open(child);
    struct pollfd fds[] = {{ending, POLLIN, 0}, {worker.connection, 0, 0}};
    int result = 0;
    while (ending >= 0 && poll(fds, COUNT_OF(fds), QUOTA_CHECK_MS) >= 0 && !fds[0].revents) {
        if (worker.request.command == AGENT_DUMP &&
            (result = account_check_folder(&worker.account)) < 0)
            print_warning("stopping the dump: %s", failure_text());
        if (result < 0 || fds[1].revents) {
            (void)kill(child, SIGINT);
            break;
        }
    }
    (void)TEMP_FAILURE_RETRY(waitpid(child, NULL, 0));
    return result;
}

/* The child answers, so that it does not depend on us. The caller heeds only the first answer,
 * and so ours only if the child gave none. */
static int run_child(void) {
    bool dumps = worker.request.command == AGENT_DUMP;
    AUTO_JSON json_t *before = dumps ? remote_copy_list_store(&worker.account) : NULL;
    if (dumps)
        TRY(check_quota());
    pid_t child = peer_fork_beside(&worker.peer);
    if (child < 0)
        return fail_errno(errno, "the agent cannot start a process beside yours");
    if (child == 0) {
        int result = work_beside_caller();
        note(dumps ? "dump" : "restore", result);
        send_answer(result);
        _exit(0);
    }
    for (size_t i = 0; i < COUNT_OF(worker.peer.caller.streams); i++) /* which a reader waits on */
        close_pointed(&worker.peer.caller.streams[i]);
    TRY(watch_child(child));
    if (dumps && remote_copy_follow_store(&worker.account, before) < 0) {
        note("push", -OUTCOME_FAILED);
        print_warning("the dump may be only on this host: %s", failure_text());
    }
    return fail(OUTCOME_RETRY, "the agent's worker was killed, or crashed");
}

static int give_store(void) {
    account_share_store(&worker.account);
    int store = open(worker.account.store, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (store < 0)
        return fail_errno(errno, "cannot open the store %s", worker.account.store);
    worker.answer_fds = (struct fd_list){{store}, 1};
    json_put(worker.answer, "store", path_json(worker.account.store));
    json_put(worker.answer, "has_remote", json_boolean(worker.account.settings->remote));
    return 0;
}

/* It frees the space too, since that is what counts against the quota. */
static int forget(struct store *store) {
    struct snapshot_info info = {0};
    if (store_find(store, worker.request.id, &info) < 0) /* it may be unreadable */
        COPY_TEXT(info.id, worker.request.id);
    TRY(store_forget_unless(store, &info, (enum naming)worker.request.kept));
    account_free_space(store);
    if (remote_copy_forget(&worker.account, info.id) < 0)
        print_warning("dump %s is still on the remote: %s", info.id, failure_text());
    return 0;
}

static int change_store(void) {
    CLEANUP(store_close_pointed) struct store *store = NULL;
    struct name name = {0};
    TRY(store_open(worker.account.store, STORE_WRITE, &store));
    if (worker.request.command == AGENT_FORGET)
        return forget(store);
    TRY(parse_tag(worker.request.tag, name.text));
    if (worker.request.command == AGENT_UNNAME)
        return name_remove(store, name.text);
    TRY(check_quota());
    COPY_TEXT(name.id, worker.request.id);
    return name_set(store, &name);
}

static int work(void) {
    TRY(peer_identify(worker.connection, &worker.peer));
    TRY(owner_of(&worker.peer, worker.account.owner));
    int result = account_open(&worker.account);
    if (result == -OUTCOME_RETRY)
        json_put(worker.answer, "busy", json_true());
    TRY(result);
    TRY(receive_request());
    switch (worker.request.command) {
    case AGENT_OPEN:
        return give_store();
    case AGENT_FETCH:
        return remote_copy_fetch(&worker.account, worker.request.tag);
    case AGENT_DUMP:
    case AGENT_RESTORE:
        return run_child();
    default:
        return change_store();
    }
}

/* A scheduler signals every process in a job's control group, and a service manager in ours. */
static int leave_listener(void) {
    static const int ignored[] = {SIGTERM, SIGHUP, SIGINT, SIGQUIT, SIGUSR1, SIGUSR2, SIGPIPE};
    (void)setsid();
    (void)signal(SIGCHLD, SIG_DFL);
    for (size_t i = 0; i < COUNT_OF(ignored); i++)
        (void)signal(ignored[i], SIG_IGN);
    progress_hide();
    worker.log = fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, 0);
    AUTO_CLOSE int warnings = memfd_create("warnings", MFD_CLOEXEC);
    if (fcntl(warnings, F_SETFL, O_APPEND) < 0 || dup2(warnings, STDOUT_FILENO) < 0 ||
        dup2(warnings, STDERR_FILENO) < 0)
        return fail_errno(errno, "the agent cannot start a worker");
    return 0;
}

void worker_run(const struct agent_settings *settings, int connection) {
    worker.connection = connection;
    worker.account.settings = settings;
    worker.answer = json_object();
    if (leave_listener() == 0)
        send_answer(work());
    _exit(0);
}

void worker_turn_away(int connection) {
    AUTO_FREE char *text = text_format(
        "{\"outcome\":%d,\"busy\":true,\"error\":\"too many of your requests came at once\"}",
        OUTCOME_RETRY);
    (void)send(connection, text, strlen(text), MSG_DONTWAIT | MSG_NOSIGNAL);
}
