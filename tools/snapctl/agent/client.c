#include "tools/snapctl/agent/client.h"

#include <errno.h>
#include <sys/un.h>
#include <unistd.h>

#include "common/settings/parse_values.h"
#include "common/store/open.h"
#include "tools/snapctl/agent/request.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/progress.h"
#include "tools/snapctl/client/reach.h"
#include "tools/snapctl/criu/probe.h"
#include "tools/snapctl/snapshot/metadata.h"
#include "tools/snapctl/snapshot/open.h"

#define QUEUE_PATIENCE_S 10
#define PAUSE_NS (50 * NS_PER_MS)

static char store_path[PATH_MAX];
static bool has_remote;

static const char *socket_path(void) {
    return setting_get(AGENT_VARIABLE) ?: AGENT_SOCKET;
}

struct call {
    int socket;
    json_t *answer;
    struct fd_list fds; /* that came with it */
    struct copy *copy;  /* whose `confirm` the agent may ask for */
};

#define AUTO_CALL CLEANUP(call_free)

static void call_free(struct call *call) {
    close_pointed(&call->socket);
    json_decref(TAKE(call->answer));
    fd_list_close(&call->fds);
}

static int call_connect(struct call *call) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    struct ucred peer;
    if (strlen(socket_path()) >= sizeof address.sun_path)
        return fail(OUTCOME_USAGE, AGENT_VARIABLE " is too long for a socket's path");
    COPY_TEXT(address.sun_path, socket_path());
    call->socket = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    if (setsockopt(call->socket, SOL_SOCKET, SO_SNDTIMEO,
                   &(struct timeval){.tv_sec = QUEUE_PATIENCE_S}, sizeof(struct timeval)) < 0 ||
        connect(call->socket, (struct sockaddr *)&address, sizeof address) < 0 ||
        getsockopt(call->socket, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) < 0)
        return fail(errno == EACCES ? OUTCOME_REFUSED : OUTCOME_RETRY,
                    "cannot reach the agent at %s: %s; ask an administrator whether `snapctl "
                    "agent` runs, and is open to you",
                    socket_path(), strerror(errno));
    return peer.uid == 0 ? 0
                         : fail(OUTCOME_REFUSED,
                                "the agent at %s is not root's, or you are in another user "
                                "namespace, which it does not work in",
                                socket_path());
}

/* If the agent has hung up, its answer says why. */
static int call_send(const struct call *call, const struct agent_request *request) {
    AUTO_JSON json_t *json = agent_request_to_json(request);
    json_put(json, "is_json", json_integer(output_is_json()));
    AUTO_FREE char *text = must(json_dumps(json, JSON_COMPACT));
    AUTO_CLOSE int self = pid_open(getpid());
    struct fd_list fds = {{self, STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}, AGENT_FD_COUNT};
    if (control_send(call->socket, text, strlen(text), &fds, 0) < 0 && errno != EPIPE &&
        errno != ECONNRESET)
        return fail_errno(errno, "cannot send the agent its request");
    return 0;
}

/* NULL once it has hung up. One that did so without reading leaves an error before its answer. */
static json_t *call_receive(struct call *call) {
    ssize_t size;
    do
        size = recv(call->socket, NULL, 0, MSG_PEEK | MSG_TRUNC);
    while (size < 0 && (errno == EINTR || errno == ECONNRESET));
    AUTO_FREE char *text = allocate((size_t)MAX(size, 0) + 1, 1);
    if (size <= 0 || control_receive(call->socket, text, (size_t)size, &call->fds, 0) != size)
        return NULL;
    return json_loads(text, 0, NULL);
}

/* After a dump's answer, the agent hangs up only when it has pushed that. */
static int call_await(struct call *call, bool to_the_end) {
    while (to_the_end || !call->answer) {
        AUTO_JSON json_t *message = call_receive(call);
        if (!message)
            break;
        AUTO_FREE char *warnings = path_from_json(json_object_get(message, "warnings"));
        if (warnings && *warnings) {
            progress_wipe();
            (void)fputs(warnings, stderr);
            progress_clear();
        }
        if (json_object_get(message, "confirm") && call->copy) {
            TRY(call->copy->confirm(call->copy->context));
            (void)send(call->socket, "", 1, MSG_NOSIGNAL);
        }
        if (json_object_get(message, "outcome") && !call->answer)
            call->answer = TAKE(message);
    }
    if (!call->answer)
        return fail(OUTCOME_RETRY, "the agent's worker was killed, or crashed; try again, and have "
                                   "an administrator read the agent's log");
    AUTO_FREE char *error = path_from_json(json_object_get(call->answer, "error"));
    uint64_t outcome = MIN(json_number(call->answer, "outcome"), OUTCOME_MISSING);
    return outcome ? fail(outcome, "%s", error ?: "") : 0;
}

/* It waits out a restart of the agent, and a turn among the owner's other requests. */
static int call_agent(struct call *call, const struct agent_request *request, uint64_t timeout_ms) {
    for (uint64_t start_ns = monotonic_ns();; sleep_ns(PAUSE_NS)) {
        call_free(call);
        int result = call_connect(call);
        bool can_repeat = result < 0 || request->command == AGENT_OPEN;
        if (result == 0)
            result = call_send(call, request);
        if (result == 0)
            result = call_await(call, request->command == AGENT_DUMP);
        can_repeat |= json_object_get(call->answer, "busy") != NULL;
        if (result != -OUTCOME_RETRY || !can_repeat ||
            (monotonic_ns() - start_ns) / NS_PER_MS >= timeout_ms) {
            progress_clear();
            return result;
        }
        progress_show_wait("Waiting for the agent");
    }
}

static int ask(struct agent_request request) {
    AUTO_CALL struct call call = {.socket = -1};
    return call_agent(&call, &request, HELPER_TIMEOUT_MS);
}

int agent_open_store(uint64_t timeout_ms, char ret_path[PATH_MAX]) {
    if (!agent_is_set_up())
        return NO_AGENT;
    if (!*store_path) {
        AUTO_CALL struct call call = {.socket = -1};
        TRY(call_agent(&call, &(struct agent_request){.command = AGENT_OPEN}, timeout_ms));
        AUTO_FREE char *path = path_from_json(json_object_get(call.answer, "store"));
        if (!path || call.fds.count != 1)
            return fail(OUTCOME_RETRY, "cannot take the store from the agent");
        COPY_TEXT(store_path, path);
        has_remote = json_is_true(json_object_get(call.answer, "has_remote"));
        /* By our pid, so that it also serves a forked child that has closed its descriptors. */
        store_set_alias(store_path, process_path(getpid(), "fd/%d", call.fds.fds[0]).text);
        call.fds.count = 0;
        criu_leave_to_agent();
    }
    memcpy(ret_path, store_path, PATH_MAX);
    return 0;
}

bool agent_has_store(const char *path) {
    return *store_path && strcmp(path, store_path) == 0;
}

int agent_fetch(const char *name) {
    if (!has_remote)
        return 0;
    progress_show_wait("Fetching from the agent's remote");
    return ask((struct agent_request){AGENT_FETCH, .tag = name});
}

static int refuse_store(const char *path) {
    return fail(OUTCOME_REFUSED,
                "the agent keeps your dumps in a store of its own, and takes no other, such as %s; "
                "leave --store out",
                path);
}

static const char *unless_empty(const char *text) {
    return text && *text ? text : NULL;
}

static void list_texts(struct text_list *list, const char *const *texts, size_t count) {
    for (; list->count < MIN(count, AGENT_LIST_MAX); list->count++)
        list->items[list->count] = texts[list->count];
}

int dump_program(const struct dump_options *options, struct dumped *dumped) {
    int opened = agent_open_store(options->timeout_ms, dumped->store);
    if (opened)
        return opened == NO_AGENT ? dump_tree(options, dumped) : opened;
    const struct request *wanted = &options->request;
    struct agent_request request = {
        .command = AGENT_DUMP,
        .pid = (uint64_t)options->root,
        .timeout_ms = options->timeout_ms,
        .ready_port = options->ready_port,
        .compress = wanted->saving.has_compress ? wanted->saving.compress + 1U : 0,
        .leave_running = options->leave_running,
        .by_signal = options->by_signal,
        .tag = unless_empty(wanted->tag),
        .engine = unless_empty(wanted->engine),
    };
    (void)parse_keep(setting_get("GPUSNAP_KEEP") ?: "", &request.keep);
    for (size_t i = 0; i < MIN(options->include_count, AGENT_LIST_MAX); i++)
        request.includes.items[request.includes.count++] = options->includes[i];
    if (*wanted->store && !agent_has_store(wanted->store))
        return refuse_store(wanted->store);

    AUTO_CALL struct call call = {.socket = -1};
    TRY(call_agent(&call, &request, options->timeout_ms));
    dumped->root = (pid_t)json_number(call.answer, "pid");
    (void)json_object_update(dumped->phases, json_object_get(call.answer, "phases"));
    return stored_find(store_path, json_string_value(json_object_get(call.answer, "id")) ?: "",
                       &dumped->info);
}

static int take_copy(struct call *call, struct copy *copy) {
    const json_t *answer = call->answer;
    static char io_path[16];
    if (call->fds.count != 2)
        return fail(OUTCOME_RETRY, "cannot take the copy from the agent");
    copy->init =
        (struct init){(pid_t)json_number(answer, "init"), call->fds.fds[0], call->fds.fds[1]};
    call->fds.count = 0;
    copy->pid = (pid_t)json_number(answer, "pid");
    if (json_object_get(answer, "output"))
        copy->output = path_from_json(json_object_get(answer, "output"));
    COPY_TEXT(io_path, json_string_value(json_object_get(answer, "io")) ?: "");
    copy->io_path = io_path;
    copy->cufile_bytes = json_number(answer, "cufile_bytes");
    copy->phases = json_incref(json_object_get(answer, "phases"));
    return listener_addresses_unpack(json_object_get(answer, "listeners"), &copy->listeners);
}

static int ask_for_copy(const struct loader_options *options, bool foreground, struct copy *copy) {
    char state[PATH_MAX];
    bool has_state = parse_path(setting_get("XDG_STATE_HOME") ?: "~/.local/state", state) == 0;
    struct agent_request request = {
        .command = AGENT_RESTORE,
        .id = copy->info.id,
        .tag = unless_empty(options->dump_tag),
        .timeout_ms = options->timeout_ms,
        .foreground = foreground,
        .is_new_instance = options->is_new_instance,
        .confirms = copy->confirm != NULL,
        .device = options->device,
        .visible = gpus_visible() ?: getenv("CUDA_VISIBLE_DEVICES"),
        .state = has_state ? state : NULL,
    };
    list_texts(&request.values, options->values, options->value_count);
    list_texts(&request.ports, options->ports, options->port_count);
    AUTO_CALL struct call call = {.socket = -1, .copy = copy};
    TRY(call_agent(&call, &request, options->timeout_ms));
    return take_copy(&call, copy);
}

int restore_program(const char *store, const char *id, struct loader_options options,
                    bool foreground, struct copy *copy) {
    if (!agent_has_store(store))
        return *store_path ? refuse_store(store)
                           : restore_copy(store, id, options, foreground, copy);
    AUTO_CLOSE __attribute__((unused)) int announcement = reach_announce_restore();
    CLEANUP(store_close_pointed) struct store *opened = NULL;
    CLEANUP(snapshot_close_pointed) struct snapshot *snapshot = NULL;
    AUTO_JSON json_t *metadata = NULL;
    TRY(store_open(store, STORE_READ, &opened));
    if (copy->accept) {
        gpus_prepare();
        TRY(snapshot_open(opened, id, &snapshot));
        TRY(metadata_load(snapshot, &metadata));
        options.snapshot = snapshot;
        options.metadata = metadata;
        int result = copy->accept(&options, copy->context);
        if (result == 0 && options.make_room)
            result = options.make_room(&options, options.context);
        if (result == -OUTCOME_REFUSED)
            return fail(OUTCOME_REFUSED, "cannot restore %s: %s", id, failure_text());
        TRY(result);
        copy->info = *snapshot_info(snapshot);
    } else {
        TRY(store_find(opened, id, &copy->info));
    }
    return ask_for_copy(&options, foreground, copy);
}

int forget_snapshot(struct store *store, const struct snapshot_info *info, enum naming kept) {
    return agent_has_store(store->path)
               ? ask((struct agent_request){AGENT_FORGET, .id = info->id, .kept = kept})
               : store_forget_unless(store, info, kept);
}

int set_name(const struct store *store, struct name *name) {
    if (!agent_has_store(store->path)) {
        CLEANUP(store_close_pointed) struct store *opened = NULL;
        TRY(store_open(store->path, STORE_WRITE, &opened));
        return name_set(opened, name);
    }
    struct name wanted = *name;
    TRY(ask((struct agent_request){AGENT_NAME, .id = wanted.id, .tag = wanted.text}));
    return name_read(store, wanted.text, name);
}

int remove_name(const struct store *store, const char *text) {
    return agent_has_store(store->path) ? ask((struct agent_request){AGENT_UNNAME, .tag = text})
                                        : name_remove(store, text);
}
