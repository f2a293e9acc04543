/* `snapctl restore`: starts a copy or a program from a snapshot, or rolls a job back. */

#include "tools/snapctl/agent/client.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/client/operation.h"
#include "tools/snapctl/client/ranks.h"
#include "tools/snapctl/client/report.h"
#include "tools/snapctl/commands/exec_preloaded.h"
#include "tools/snapctl/commands/start_copy.h"
#include "tools/snapctl/snapshot/metadata.h"
#include "tools/snapctl/snapshot/open.h"

#define COPY_OPTIONS                                                                               \
    (OPTION_BIT(FOREGROUND) | OPTION_BIT(SET) | OPTION_BIT(DEVICE) | OPTION_BIT(PORT) |            \
     FROM_OPTIONS)
#define LOADER_OPTIONS (OPTION_BIT(CRIU) | OPTION_BIT(IO))

static int refuse_options(const struct arguments *arguments, uint64_t options, const char *form) {
    for (enum option_id option = 0; option < OPTION_COUNT; option++)
        if (arguments->options[option] && options & 1ULL << option)
            return fail(OUTCOME_USAGE, "--%s does not go with %s", option_specs[option].name, form);
    return 0;
}

static int roll_back(const struct arguments *arguments) {
    TRY(refuse_options(arguments, LAUNCH_OPTIONS | COPY_OPTIONS, "--into"));
    if (!arguments->options[OPTION_FORCE])
        return fail(OUTCOME_USAGE,
                    "--into rolls back device memory but not host memory, so the program's own "
                    "variables may no longer match its data; add --force to accept that");

    AUTO_JOB struct job job = {0};
    TRY(arguments_job(arguments, arguments->options[OPTION_INTO], &job));
    if (job.count > 1)
        return fail(OUTCOME_REFUSED,
                    "a snapshot is of one process, but %zu use the GPU under process %s; name "
                    "one of those that `snapctl ps` lists",
                    job.count, arguments->options[OPTION_INTO]);
    TRY(job_add_ranks(&job));
    if (job.count > 1)
        return fail(OUTCOME_REFUSED,
                    "a snapshot is of one process, but process %s shares memory, events or NCCL "
                    "with other ranks",
                    arguments->options[OPTION_INTO]);

    struct request *request = &job.request;
    if (!*request->store) {
        TRY(job_step(&job, NULL, STEP_STATUS, job_left_ms(&job)));
        memcpy(request->store, job.members[0].reply.status.store, sizeof request->store);
    }
    struct snapshot_info info;
    TRY(stored_find(request->store, arguments->operands[0], &info));
    TRY(stored_check_trusted(request->store, job.members[0].process.uid));
    memcpy(request->snapshot, info.id, sizeof request->snapshot);
    TRY(operation_run(&job, OPERATION_ROLL_BACK));
    report_operation(&job);
    return 0;
}

static int start_program(const struct arguments *arguments) {
    TRY(refuse_options(arguments,
                       OPTION_BIT(INTO) | OPTION_BIT(FORCE) | OPTION_BIT(TIMEOUT) | COPY_OPTIONS,
                       "a COMMAND"));
    char store[PATH_MAX];
    TRY(arguments_store(arguments, store));
    AUTO_STORED struct stored stored = {0};
    TRY(stored_open(store, arguments->operands[0], &stored));
    TRY(stored_check_replayable(&stored));
    TRY(stored_check_trusted(store, 0));
    TRY(preload_set_restore(stored.info->id, store));
    return launch(arguments);
}

static int start_dump(const struct arguments *arguments, const char *store, const char *id,
                      struct dump_source *source) {
    TRY(refuse_options(arguments, (LAUNCH_OPTIONS & ~LOADER_OPTIONS) | OPTION_BIT(FORCE),
                       "a dump, which keeps the settings that its process had"));
    struct copy copy = COPY_INIT;
    copy.source = source;
    return start_copy(arguments, store, id, arguments->options[OPTION_FOREGROUND] != NULL, copy);
}

static int start_from_remote(const struct arguments *arguments, const char *store) {
    AUTO_STREAM struct stream stream = STREAM_CLOSED;
    struct snapshot_info info;
    TRY(start_copy_stream(arguments, store, &stream));
    TRY(stream_find(&stream, arguments->operands[0], &info));
    return start_dump(arguments, store, info.id, &stream.source);
}

/* On its remote, and then among the user's own snapshots, so as to say why that is no dump. */
static int look_beyond_agents_store(const struct arguments *arguments, char store[PATH_MAX]) {
    struct snapshot_info info;
    char own[PATH_MAX];
    const char *name = arguments->operands[0];
    if (!agent_has_store(store) || stored_find(store, name, &info) != -OUTCOME_MISSING)
        return 0;
    TRY(agent_fetch(name));
    if (stored_find(store, name, &info) == -OUTCOME_MISSING && default_store(own) == 0 &&
        stored_find(own, name, &info) == 0)
        memcpy(store, own, PATH_MAX);
    return 0;
}

static int start_process(const struct arguments *arguments) {
    char store[PATH_MAX];
    struct snapshot_info info;
    TRY(arguments_dump_store(arguments, store));
    if (arguments->options[OPTION_FROM])
        return start_from_remote(arguments, store);
    TRY(look_beyond_agents_store(arguments, store));
    TRY(stored_find(store, arguments->operands[0], &info));
    struct snapshot_info dump;
    bool hides_dump = info.kind != SNAPSHOT_PROCESS &&
                      metadata_find_named(store, arguments->operands[0], &dump) == 0;
    /* A copy that has slept has left such a snapshot under its dump's tag. */
    if (hides_dump && info.for_suspend && strcmp(info.tag, arguments->operands[0]) == 0)
        info = dump;
    if (info.kind == SNAPSHOT_PROCESS)
        return start_dump(arguments, store, info.id, NULL);
    AUTO_FREE char *hint = hides_dump ? text_format(". The newest dump is %s", dump.id)
                                      : must(strdup(". `snapctl dump PID` saves a whole process"));
    return fail(OUTCOME_USAGE,
                "snapshot %s holds GPU state, and no process to start. Roll a live process back "
                "with `snapctl restore %s --into PID --force`, or start a program on it with "
                "`snapctl restore %s -- COMMAND`%s",
                info.id, info.id, info.id, hint);
}

int command_restore(const struct arguments *arguments) {
    if (arguments->program)
        return start_program(arguments);
    return arguments->options[OPTION_INTO] ? roll_back(arguments) : start_process(arguments);
}
