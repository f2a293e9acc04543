/* `snapctl run`: starts a program under the library, or its dump in its place. */
#include <errno.h>
#include <sys/resource.h>
#include <unistd.h>

#include "common/settings/parse_values.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/commands/exec_preloaded.h"
#include "tools/snapctl/commands/start_copy.h"
#include "tools/snapctl/criu/probe.h"
#include "tools/snapctl/gpu/devices.h"
#include "tools/snapctl/process/compatibility.h"
#include "tools/snapctl/process/dump_ability.h"
#include "tools/snapctl/process/foreground.h"
#include "tools/snapctl/process/start_record.h"
#include "tools/snapctl/snapshot/metadata.h"

#define RETRY_PAUSE_MS 500

struct run {
    const struct arguments *arguments;
    const char *name;
    json_t *present; /* the start record of its command */
    char store[PATH_MAX];
    struct snapshot_info *dumps; /* that the name stands for, oldest first */
    size_t count;
    char unreadable[FAILURE_TEXT_MAX]; /* about a snapshot that cannot be read, or empty */
    bool holds_progress, is_stale, has_warned;
};

static void run_free(struct run *run) {
    json_decref(run->present);
    free(run->dumps);
}

static bool is_same_tag(const char *first, const char *second) {
    return first && second && strcmp(first, second) == 0;
}

/* A job whose --tag is another has its progress there. */
static bool is_named(const struct run *run, const char *tag) {
    return strcmp(run->name, "latest") == 0 || is_same_tag(tag, run->name) ||
           (launch_is_job(run->arguments) &&
            is_same_tag(tag, launch_setting(run->arguments, OPTION_TAG)));
}

static void note_unreadable(const char *id, void *context) {
    struct run *run = context;
    (void)snprintf(run->unreadable, sizeof run->unreadable,
                   "snapshot %s may be a dump of '%s', and cannot be read: %s", id, run->name,
                   failure_text());
}

/* Only a whole id counts, so that a tag such as 70b is not taken for the start of one. */
static int find_dumps(struct run *run) {
    CLEANUP(store_close_pointed) struct store *store = NULL;
    size_t listed;
    TRY(arguments_store(run->arguments, run->store));
    TRY(store_open(run->store, STORE_READ, &store));
    TRY(store_list(store, note_unreadable, run, &run->dumps, &listed));
    for (const struct snapshot_info *info = run->dumps; info < run->dumps + listed; info++)
        if (info->kind == SNAPSHOT_PROCESS &&
            (is_named(run, info->tag) || strcasecmp(info->id, run->name) == 0))
            run->dumps[run->count++] = *info;
    if (*run->unreadable && !run->count)
        return fail(OUTCOME_DAMAGED, "%s", run->unreadable);
    if (*run->unreadable)
        print_warning("%s", run->unreadable);
    return run->count
               ? 0
               : fail(OUTCOME_MISSING, "there is no dump of '%s' in %s", run->name, run->store);
}

/* A copy keeps the settings that its original had, whatever this command line says. */
static int check_next_dump(const struct run *run, const json_t *metadata, const json_t *record) {
    const json_t *job = json_object_get(record, "job");
    const char *store = json_string_value(json_object_get(job, "store"));
    const char *tag = json_string_value(json_object_get(job, "tag"));
    if (record && !dump_holds_progress(metadata))
        return fail(OUTCOME_REFUSED, "it was first started without that setting");
    if (store && (!is_same_file(store, run->store) || !is_named(run, tag)))
        print_warning("this job's dumps will go to %s with the tag '%s', as it was first told, and "
                      "this command will not find them there",
                      store, tag ?: "");
    return dump_ability_check(store ?: run->store);
}

static int accept_dump(struct loader_options *options, void *context) {
    struct run *run = context;
    AUTO_JSON json_t *record = NULL;
    run->holds_progress |= dump_holds_progress(options->metadata);
    options->is_new_instance = !run->holds_progress;
    TRY(start_record_load(options->snapshot, options->metadata, &record));
    run->is_stale = record && start_record_compare(record, run->present) < 0;
    if (run->is_stale)
        return fail(OUTCOME_REFUSED, "since its program started, %s", failure_text());
    if (run->holds_progress && !run->has_warned &&
        check_next_dump(run, options->metadata, record) < 0)
        launch_warn_of_no_dump();
    run->has_warned = true;
    return 0;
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
    for (size_t i = run->count; i--;) {
        CLEANUP(snapshot_close_pointed) struct snapshot *snapshot = NULL;
        AUTO_JSON json_t *metadata = NULL;
        if (open_dump(run, run->dumps[i].id, &snapshot, &metadata) == 0)
            return dump_holds_progress(metadata);
    }
    return false;
}

static int pretend_to_restore(struct run *run, const char *id) {
    CLEANUP(store_close_pointed) struct store *store = NULL;
    CLEANUP(snapshot_close_pointed) struct snapshot *snapshot = NULL;
    AUTO_JSON json_t *metadata = NULL;
    TRY(launch_choose_criu(run->arguments));
    TRY(criu_probe((char[32]){0}));
    TRY(restore_open_store(run->store, &store));
    TRY(open_dump(run, id, &snapshot, &metadata));
    TRY(accept_dump(&(struct loader_options){.snapshot = snapshot, .metadata = metadata}, run));
    gpus_prepare();
    TRY(compatibility_check(snapshot, arguments_value(run->arguments, OPTION_DEVICE), true));
    if (output_is_json())
        print_json(json_pack("{ss}", "id", id));
    else
        print_line("Would restore snapshot %s", id);
    return 0;
}

/* Returns only a failure, unless this is a dry run. */
static int restore(struct run *run, const char *id) {
    struct copy copy = COPY_INIT;
    copy.accept = accept_dump;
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
    for (size_t i = run->count - 1;;) {
        int result = restore(run, run->dumps[i].id);
        if (!run->holds_progress)
            return result;
        if (result == -OUTCOME_DAMAGED && i > 0) {
            print_warning("going back to the older dump %s: %s", run->dumps[--i].id,
                          failure_text());
        } else if (result == -OUTCOME_RETRY &&
                   (monotonic_ns() - start_ns) / NS_PER_MS < timeout_ms) {
            if (!has_waited)
                print_warning("waiting for up to %s: %s",
                              duration_text(timeout_ms * NS_PER_MS).text, failure_text());
            has_waited = true;
            sleep_ns(RETRY_PAUSE_MS * NS_PER_MS);
        } else {
            return result;
        }
    }
}

static int refuse_cold_start(const struct run *run, int result) {
    const char *remedy = result == -OUTCOME_RETRY ? " --timeout waits longer." : "";
    if (run->is_stale)
        remedy = " To go on as it was, pass --ignore for what differs, or use `snapctl restore`.";
    return fail(
        -result,
        "%.700s. This job holds progress, so it is not started cold, and its dumps are "
        "untouched.%s To start afresh, use another tag or store, or `snapctl forget` its dumps",
        failure_text(), remedy);
}

/* Gives OUTCOME_MISSING if the command is to start cold. */
static int try_to_restore(const struct arguments *arguments, const char *name) {
    CLEANUP(run_free)
    struct run run = {arguments, name, launch_describe(arguments),
                      .holds_progress = launch_is_job(arguments)};
    uint64_t timeout_ms;
    TRY(arguments_timeout(arguments, &timeout_ms));
    int result = find_dumps(&run);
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

/* Pid 1 cannot be dumped, so snapctl keeps that place, and the program is its child. */
static int launch_below(const struct arguments *arguments) {
    (void)setsid();
    foreground_hold_signals(true);
    pid_t pid = fork();
    if (pid < 0)
        return fail_errno(errno, "cannot start '%s'", arguments->program[0]);
    if (pid > 0)
        exit(foreground_wait(pid, NULL));
    foreground_hold_signals(false);
    return launch(arguments);
}

int command_run(const struct arguments *arguments) {
    const char *name = arguments_value(arguments, OPTION_RESTORE);
    bool is_dry = arguments->options[OPTION_DRY_RUN];
    if (!name && is_dry)
        return fail(OUTCOME_USAGE, "--dry-run goes only with --restore");
    if (!name && arguments->options[OPTION_RESTORE])
        return fail(OUTCOME_USAGE, "--restore: the tag is empty");
    if (!name)
        return getpid() == 1 && launch_is_job(arguments) ? launch_below(arguments)
                                                         : launch(arguments);

    struct rlimit descriptors;
    (void)getrlimit(RLIMIT_NOFILE, &descriptors);
    int result = try_to_restore(arguments, name);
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
    return getpid() == 1 ? launch_below(arguments) : launch(arguments);
}
