/* `snapctl run`: starts a program under the library, or its dump in its place. */
#include <errno.h>
#include <signal.h>
#include <sys/resource.h>
#include <unistd.h>

#include "common/settings/parse_values.h"
#include "tools/snapctl/agent/client.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/client/reach.h"
#include "tools/snapctl/commands/exec_preloaded.h"
#include "tools/snapctl/commands/first_dump.h"
#include "tools/snapctl/commands/start_copy.h"
#include "tools/snapctl/gpu/devices.h"
#include "tools/snapctl/process/compatibility.h"
#include "tools/snapctl/process/dump_ability.h"
#include "tools/snapctl/process/foreground.h"
#include "tools/snapctl/process/helper.h"
#include "tools/snapctl/process/start_record.h"
#include "tools/snapctl/snapshot/metadata.h"

#define RETRY_PAUSE_MS 500

struct dumps {
    struct snapshot_info *items; /* oldest first */
    size_t count;
    char unreadable[FAILURE_TEXT_MAX]; /* about a snapshot that cannot be read, or empty */
};

struct run {
    const struct arguments *arguments;
    const char *name;
    json_t *present; /* the start record of its command */
    char store[PATH_MAX];
    char tag[SNAPSHOT_TAG_SIZE];  /* the program's own setting, or empty */
    struct name named, own;       /* what those two are in the store, or on the remote */
    struct dumps dumps;           /* that the name stands for */
    struct stream stream;         /* of --from */
    struct snapshot_info *pushed; /* what is there */
    size_t pushed_count;
    size_t skipped; /* how many of the newest have proved damaged */
    bool holds_progress, is_stale, has_warned;
};

static void dumps_free(struct dumps *dumps) {
    free(dumps->items);
}

static void run_free(struct run *run) {
    json_decref(run->present);
    dumps_free(&run->dumps);
    free(run->pushed);
    stream_close(&run->stream);
}

/* A job whose --tag is another has its progress there. */
static bool is_named(const struct run *run, const char *tag) {
    return strcmp(run->name, "latest") == 0 || strcmp(tag, run->name) == 0 ||
           (launch_is_job(run->arguments) && *tag && strcmp(tag, run->tag) == 0);
}

static bool covers(const struct run *run, const struct snapshot_info *info) {
    return strcmp(run->name, "latest") == 0 || strcasecmp(info->id, run->name) == 0 ||
           name_covers(&run->named, info) || name_covers(&run->own, info);
}

/* Of the store's and the remote's, the one that was set last counts. */
static int read_names(struct run *run, const struct store *store) {
    struct name named, own;
    TRY(name_read(store, run->name, &named));
    TRY(name_read(store, launch_is_job(run->arguments) ? run->tag : "", &own));
    if (named.set_ns >= run->named.set_ns)
        run->named = named;
    if (own.set_ns >= run->own.set_ns)
        run->own = own;
    return 0;
}

/* Or a job would go on from some other dump, or start cold. */
static int check_has_dump(const struct name *name, const struct dumps *dumps) {
    if (!*name->id || name_choose(name, dumps->items, dumps->count))
        return 0;
    return fail(OUTCOME_DAMAGED,
                "'%s' names snapshot %s, which is gone, cannot be read or is no dump; `snapctl "
                "tag` moves the name, or removes it",
                name->text, name->id);
}

static void note_unreadable(const char *id, void *context) {
    struct dumps *dumps = context;
    (void)snprintf(dumps->unreadable, sizeof dumps->unreadable,
                   "snapshot %s may be a dump of it, and cannot be read: %s", id, failure_text());
}

static bool has_id(const struct snapshot_info *infos, size_t count, const char *id) {
    bool found = false;
    for (size_t i = 0; i < count; i++)
        found |= strcmp(infos[i].id, id) == 0;
    return found;
}

/* Only a whole id counts, so that a tag such as 70b is not taken for the start of one. */
static int list_dumps(struct run *run, struct dumps *dumps) {
    CLEANUP(store_close_pointed) struct store *store = NULL;
    size_t listed;
    TRY(store_open(run->store, STORE_READ, &store));
    TRY(read_names(run, store));
    TRY(store_list(store, note_unreadable, dumps, &dumps->items, &listed));
    dumps->items =
        must(reallocarray(dumps->items, listed + run->pushed_count + 1, sizeof *dumps->items));
    for (size_t i = 0; i < listed + run->pushed_count; i++) {
        const struct snapshot_info *info = i < listed ? &dumps->items[i] : &run->pushed[i - listed];
        if (info->kind == SNAPSHOT_PROCESS && covers(run, info) &&
            (i < listed || !has_id(dumps->items, dumps->count, info->id)))
            dumps->items[dumps->count++] = *info;
    }
    qsort(dumps->items, dumps->count, sizeof *dumps->items, snapshot_compare_age);
    TRY(check_has_dump(&run->named, dumps));
    return check_has_dump(&run->own, dumps);
}

static int open_dump(const struct run *run, const char *id, struct snapshot **ret_snapshot,
                     json_t **ret_metadata) {
    CLEANUP(store_close_pointed) struct store *store = NULL;
    TRY(store_open(run->store, STORE_READ, &store));
    TRY(snapshot_open(store, id, ret_snapshot));
    return metadata_load(*ret_snapshot, ret_metadata);
}

/* A restore may have failed before it could tell. The newest dump that can be read decides. */
static bool dumps_hold_progress(const struct run *run) {
    for (size_t i = run->dumps.count; i--;) {
        CLEANUP(snapshot_close_pointed) struct snapshot *snapshot = NULL;
        AUTO_JSON json_t *metadata = NULL;
        if (open_dump(run, run->dumps.items[i].id, &snapshot, &metadata) == 0)
            return dump_holds_progress(metadata);
    }
    return false;
}

static int fetch_from_agent(const struct run *run) {
    TRY(agent_fetch(run->name));
    bool has_other_tag = *run->tag && strcmp(run->tag, run->name) != 0 && is_named(run, run->tag);
    return has_other_tag ? agent_fetch(run->tag) : 0;
}

/* A job's newest dump may be there, whereas a server loses only time. */
static int list_remote(struct run *run) {
    bool has_from = run->arguments->options[OPTION_FROM];
    int result = has_from ? stream_list(&run->stream, run->name, note_unreadable, &run->dumps,
                                        &run->pushed, &run->pushed_count)
                          : fetch_from_agent(run);
    if (result == 0)
        return has_from ? read_names(run, run->stream.remote.listed) : 0;
    KEEPING_FAILURE(if (list_dumps(run, &run->dumps) == 0) run->holds_progress |=
                    dumps_hold_progress(run));
    dumps_free(&run->dumps);
    run->dumps = (struct dumps){0};
    if (!run->holds_progress) {
        print_warning("going on without the remote: %s", failure_text());
        return 0;
    }
    return result == -OUTCOME_MISSING ? -OUTCOME_RETRY : result;
}

static int find_dumps(struct run *run) {
    struct dumps *dumps = &run->dumps;
    TRY(list_remote(run));
    TRY(list_dumps(run, dumps));
    if (*dumps->unreadable && !dumps->count)
        return fail(OUTCOME_DAMAGED, "'%s': %s", run->name, dumps->unreadable);
    if (*dumps->unreadable)
        print_warning("'%s': %s", run->name, dumps->unreadable);
    return dumps->count
               ? 0
               : fail(OUTCOME_MISSING, "there is no dump of '%s' in %s", run->name, run->store);
}

/* What kept a job from the GPU may have been its last run, which has since dumped and ended. */
static int check_for_newer_dump(void *context) {
    struct run *run = context;
    CLEANUP(dumps_free) struct dumps now = {0};
    if (!run->holds_progress || list_dumps(run, &now) < 0 || !now.count ||
        strcmp(now.items[now.count - 1].id, run->dumps.items[run->dumps.count - 1].id) == 0)
        return 0;
    struct dumps earlier = run->dumps;
    run->dumps = now;
    run->skipped = 0;
    now = earlier;
    return fail(OUTCOME_RETRY, "a newer dump has come");
}

/* A copy keeps the signal settings that its original had, whatever this command line says. */
static int check_next_dump(const struct run *run, const json_t *metadata, const json_t *record) {
    if (record && !dump_holds_progress(metadata))
        return fail(OUTCOME_REFUSED, "it was first started without that setting");
    return dump_ability_check(run->store);
}

static int accept_dump(struct loader_options *options, void *context) {
    struct run *run = context;
    AUTO_JSON json_t *record = NULL;
    run->holds_progress |= dump_holds_progress(options->metadata);
    options->is_new_instance = !run->holds_progress;
    /* So that this command finds what the copy dumps, wherever its original would have put that. */
    options->dump_store = run->store;
    const char *tag = *run->named.id ? run->name : snapshot_info(options->snapshot)->tag;
    options->dump_tag = *run->tag && is_named(run, run->tag) ? run->tag : tag;
    TRY(start_record_load(options->snapshot, options->metadata, &record));
    run->is_stale = record && start_record_compare(record, run->present) < 0;
    if (run->is_stale)
        return fail(OUTCOME_REFUSED, "compared with its dump, %s", failure_text());
    if (run->holds_progress && !run->has_warned &&
        check_next_dump(run, options->metadata, record) < 0)
        launch_warn_of_no_dump();
    run->has_warned = true;
    return 0;
}

static int pretend_to_restore(struct run *run, const char *id) {
    CLEANUP(store_close_pointed) struct store *store = NULL;
    CLEANUP(snapshot_close_pointed) struct snapshot *snapshot = NULL;
    AUTO_JSON json_t *metadata = NULL;
    TRY(launch_choose_criu(run->arguments));
    TRY(restore_open_store(run->store, &store));
    TRY(open_dump(run, id, &snapshot, &metadata));
    CLEANUP(files_free) struct files files = {0};
    struct loader_options options = {snapshot, metadata,
                                     .device = arguments_value(run->arguments, OPTION_DEVICE)};
    TRY(accept_dump(&options, run));
    gpus_prepare();
    TRY(compatibility_check_resources(&options, &files, NULL));
    if (output_is_json())
        print_json(json_pack("{ss}", "id", id));
    else
        print_line("Would restore snapshot %s", id);
    return 0;
}

static const char *chosen_id(const struct run *run) {
    return run->dumps.items[run->dumps.count - 1 - run->skipped].id;
}

/* Returns only a failure, unless this is a dry run. */
static int restore(struct run *run) {
    char id[SNAPSHOT_ID_SIZE];
    COPY_TEXT(id, chosen_id(run));
    struct copy copy = COPY_INIT;
    if (has_id(run->pushed, run->pushed_count, id))
        copy.source = &run->stream.source;
    else
        stream_hang_up(&run->stream); /* or signals would be put off */
    copy.accept = accept_dump;
    copy.confirm = check_for_newer_dump;
    copy.context = run;
    int result = run->arguments->options[OPTION_DRY_RUN]
                     ? pretend_to_restore(run, id)
                     : start_copy(run->arguments, run->store, id, true, copy);
    if (result < 0 && !run->holds_progress)
        KEEPING_FAILURE(run->holds_progress = dumps_hold_progress(run));
    return result;
}

/* A server gets one try. A job waits out a shortage, and goes back from a damaged dump. */
static int restore_newest(struct run *run, uint64_t timeout_ms) {
    uint64_t start_ns = monotonic_ns();
    bool has_waited = false;
    for (;;) {
        int result = restore(run);
        if (!run->holds_progress)
            return result;
        if (result == -OUTCOME_DAMAGED && run->skipped + 1 < run->dumps.count) {
            run->skipped++;
            print_warning("going back to the older dump %s: %s", chosen_id(run), failure_text());
        } else if ((result == -OUTCOME_RETRY || result == -OUTCOME_MISSING) &&
                   (monotonic_ns() - start_ns) / NS_PER_MS < timeout_ms) {
            if (!has_waited)
                print_warning("waiting for up to %s: %s",
                              duration_text(timeout_ms * NS_PER_MS).text, failure_text());
            has_waited = true;
            sleep_ns(RETRY_PAUSE_MS * NS_PER_MS);
            (void)check_for_newer_dump(run);
        } else {
            return result;
        }
    }
}

static int refuse_cold_start(const struct run *run, int result) {
    const char *remedy = result == -OUTCOME_RETRY ? " --timeout waits longer." : "";
    if (run->is_stale)
        remedy =
            " To go on as it was, use `snapctl restore`, or --ignore for a variable or a file.";
    return fail(
        -result,
        "%.700s. This job holds progress, so it is not started cold, and its dumps are "
        "untouched.%s To start afresh, use another tag or store, or `snapctl forget` its dumps",
        failure_text(), remedy);
}

/* The agent has no dump of the job, but root may have made one, or the user may have pulled one. */
static int check_own_store(struct run *run) {
    char cause[FAILURE_TEXT_MAX];
    COPY_TEXT(cause, failure_text());
    CLEANUP(dumps_free) struct dumps own = {0};
    if (arguments_store(run->arguments, run->store) < 0 || list_dumps(run, &own) < 0 || !own.count)
        return fail(OUTCOME_MISSING, "%s", cause);
    return fail(OUTCOME_REFUSED,
                "dump %s is in %s, which the agent does not restore from; root can move it to the "
                "agent's store with `snapctl push` and `snapctl pull`",
                own.items[own.count - 1].id, run->store);
}

/* Its dumps may be with an agent that has yet to start, and a fresh run's would displace them. */
static int check_can_find_dumps(const struct arguments *arguments) {
    if (!launch_is_job(arguments) || geteuid() == 0 || agent_is_set_up() ||
        setting_get(AGENT_VARIABLE))
        return 0;
    return fail(OUTCOME_REFUSED,
                "there is no agent, so this job could neither find its dumps nor make one; have an "
                "administrator start `snapctl agent`, or set " AGENT_VARIABLE
                "=none to run it from the start without dumps");
}

/* Gives OUTCOME_MISSING if the command is to start cold. */
static int try_to_restore(const struct arguments *arguments, const char *name) {
    CLEANUP(run_free)
    struct run run = {arguments, name, launch_describe(arguments), .stream = STREAM_CLOSED,
                      .holds_progress = launch_is_job(arguments)};
    uint64_t timeout_ms;
    TRY(arguments_timeout(arguments, &timeout_ms));
    (void)parse_tag(launch_setting(arguments, OPTION_TAG) ?: "", run.tag);
    int result = arguments_dump_store(arguments, run.store);
    if (result == -OUTCOME_REFUSED && agent_is_set_up() && arguments->options[OPTION_FROM])
        return result;
    if (result == 0 && arguments->options[OPTION_FROM])
        TRY(start_copy_stream(arguments, run.store, &run.stream));
    if (result == 0)
        result = find_dumps(&run);
    if (result == -OUTCOME_MISSING && run.holds_progress && agent_has_store(run.store))
        result = check_own_store(&run);
    if (result == -OUTCOME_MISSING)
        return result;
    if (result == 0)
        result = restore_newest(&run, timeout_ms);
    if (result == 0)
        return 0;
    if (!run.holds_progress)
        return -OUTCOME_MISSING;
    return refuse_cold_start(&run, result == -OUTCOME_MISSING ? -OUTCOME_RETRY : result);
}

/* A scheduler's request for a checkpoint must not end a restore, as a request to stop may. */
static int ignorable_trigger(const struct arguments *arguments) {
    enum signal_action action;
    const char *name = launch_setting(arguments, OPTION_ON_SIGNAL);
    bool exits = name && parse_signal_action(name, &action) == 0 && action == ON_SIGNAL_DUMP_EXIT;
    int trigger = launch_signal(arguments);
    return exits || trigger == SIGTERM || trigger == SIGINT ? 0 : trigger;
}

/* Pid 1 cannot be dumped from within, so snapctl keeps that place, and the program is its child.
 * Until a first dump is made, other commands wait as they would for a restore. */
static int launch_below(const struct arguments *arguments) {
    bool dumps = arguments->options[OPTION_WHEN_READY];
    AUTO_CLOSE int announcement = dumps ? reach_announce_restore() : -1;
    if (getpid() == 1)
        (void)setsid();
    foreground_hold_signals(true);
    pid_t pid = fork();
    if (pid < 0)
        return fail_errno(errno, "cannot start '%s'", arguments->program[0]);
    if (pid > 0 && dumps)
        first_dump_start(arguments, pid);
    close_pointed(&announcement);
    if (pid > 0)
        helper_outlast_and_exit(foreground_wait(pid, NULL));
    foreground_hold_signals(false);
    return launch(arguments);
}

int command_run(const struct arguments *arguments) {
    const char *name = arguments_value(arguments, OPTION_RESTORE);
    bool is_dry = arguments->options[OPTION_DRY_RUN];
    if (!name && is_dry)
        return fail(OUTCOME_USAGE, "--dry-run goes only with --restore");
    if (arguments->options[OPTION_FROM] && (!name || is_dry))
        return fail(OUTCOME_USAGE, "--from goes only with --restore, and not with --dry-run");
    if (!name && arguments->options[OPTION_WHEN_READY])
        return fail(OUTCOME_USAGE, "--when-ready goes only with --restore");
    if (!name && arguments->options[OPTION_RESTORE])
        return fail(OUTCOME_USAGE, "--restore: the tag is empty");
    if (!name)
        return getpid() == 1 && launch_is_job(arguments) ? launch_below(arguments)
                                                         : launch(arguments);

    TRY(check_can_find_dumps(arguments));
    struct rlimit descriptors;
    (void)getrlimit(RLIMIT_NOFILE, &descriptors);
    int trigger = ignorable_trigger(arguments);
    sighandler_t inherited = signal(trigger, SIG_IGN);
    int result = try_to_restore(arguments, name);
    (void)signal(trigger, inherited);
    if (result != -OUTCOME_MISSING)
        return result;
    if (is_dry)
        return fail(OUTCOME_MISSING, "it would start cold: %s", failure_text());
    print_warning("starting cold: %s", failure_text());
    (void)setrlimit(RLIMIT_NOFILE, &descriptors);
    gpus_unprepare();
    /* So that the next start finds what this one dumps. */
    if (!setting_get("GPUSNAP_TAG") && check_tag(name) == 0)
        (void)setenv("GPUSNAP_TAG", name, 1);
    return getpid() == 1 || arguments->options[OPTION_WHEN_READY] ? launch_below(arguments)
                                                                  : launch(arguments);
}
