#include "tools/snapctl/commands/exec_preloaded.h"

#include <errno.h>
#include <signal.h>
#include <unistd.h>

#include "common/settings/parse_values.h"
#include "tools/snapctl/agent/client.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/criu/enter_namespaces.h"
#include "tools/snapctl/gpu/single_host.h"
#include "tools/snapctl/process/dump_ability.h"
#include "tools/snapctl/process/start_record.h"

int launch_choose_criu(const struct arguments *arguments) {
    const char *criu = arguments_value(arguments, OPTION_CRIU);
    return criu ? preload_set_variable(option_specs[OPTION_CRIU].variable, criu) : 0;
}

const char *launch_setting(const struct arguments *arguments, enum option_id option) {
    return arguments->options[option] ? arguments_value(arguments, option)
                                      : setting_get(option_specs[option].variable);
}

int launch_signal(const struct arguments *arguments) {
    const char *name = launch_setting(arguments, OPTION_SIGNAL);
    int signal;
    return name && parse_signal(name, &signal) == 0 ? signal : SIGUSR2;
}

bool launch_is_job(const struct arguments *arguments) {
    return action_is_dump(launch_setting(arguments, OPTION_ON_SIGNAL));
}

json_t *launch_describe(const struct arguments *arguments) {
    AUTO_FREE char *ignored = must(strdup(setting_get(option_specs[OPTION_IGNORE].variable) ?: ""));
    for (size_t i = 0; i < arguments->ignored_count; i++) {
        AUTO_FREE char *earlier = ignored;
        ignored = text_format("%s,%s", earlier, arguments->ignored[i]);
    }
    return start_record_new(arguments->program, ignored);
}

void launch_warn_of_no_dump(void) {
    print_warning("this job will not be able to dump when it is signalled: %s", failure_text());
}

static int check_job(const struct arguments *arguments) {
    char store[PATH_MAX];
    struct process self;
    int opened = agent_open_store(AGENT_BRIEF_MS, store);
    TRY(opened == NO_AGENT ? arguments_store(arguments, store) : opened);
    if (!launch_signal(arguments))
        return fail(OUTCOME_REFUSED, "its signal is set to none");
    TRY(launch_choose_criu(arguments));
    TRY(dump_ability_check(store));
    TRY(process_read(getpid(), &self));
    return namespaces_check(&self);
}

/* What is in the way of a job's dumps. */
static json_t *describe_job(const struct arguments *arguments) {
    bool can_dump = check_job(arguments) == 0;
    if (!can_dump)
        launch_warn_of_no_dump();
    return json_pack("{so}", "obstacle", json_text(can_dump ? NULL : failure_text()));
}

/* The program can run without it. */
static void leave_record(const struct arguments *arguments) {
    AUTO_JSON json_t *record = launch_describe(arguments);
    if (launch_is_job(arguments))
        json_put(record, "job", describe_job(arguments));
    if (start_record_leave(record, arguments->program, arguments->options[OPTION_RESTORE]) < 0)
        print_warning("%s", failure_text());
}

static int export_settings(const struct arguments *arguments) {
    for (enum option_id option = 0; option < OPTION_COUNT; option++)
        if (option_specs[option].variable && arguments->options[option])
            TRY(preload_set_variable(option_specs[option].variable,
                                     arguments_value(arguments, option)));
    if (!arguments_value(arguments, OPTION_STORE))
        return 0;

    /* Absolute, so that children that start in other folders share the store. */
    char store[PATH_MAX];
    TRY(arguments_store(arguments, store));
    return preload_set_variable(option_specs[OPTION_STORE].variable, store);
}

/* Whether it is started in order to be dumped or to sleep. */
static bool is_to_leave_gpu(const struct arguments *arguments) {
    uint64_t idle_ms = 0;
    char pool[POOL_NAME_SIZE] = "";
    (void)parse_idle(launch_setting(arguments, OPTION_IDLE) ?: "off", &idle_ms);
    (void)parse_pool(launch_setting(arguments, OPTION_POOL) ?: "off", pool);
    return arguments->options[OPTION_RESTORE] || idle_ms || *pool || launch_is_job(arguments);
}

/* A user who has turned it off needs no advice. */
static int prepare_single_host(const struct arguments *arguments) {
    bool is_on;
    if (parse_switch(launch_setting(arguments, OPTION_SINGLE_HOST) ?: "", &is_on) == 0)
        return is_on ? single_host_set_variables() : 0;
    if (is_to_leave_gpu(arguments))
        single_host_advise();
    return 0;
}

int launch(const struct arguments *arguments) {
    char library[PATH_MAX];
    TRY(preload_find_library(library));
    leave_record(arguments);
    TRY(prepare_single_host(arguments));
    TRY(preload_library(library));
    TRY(preload_python_module());
    TRY(export_settings(arguments));
    execvp(arguments->program[0], arguments->program);
    int error = errno;
    if (error == ENOENT && !strchr(*arguments->program, '/') &&
        access(*arguments->program, F_OK) == 0)
        return fail_errno(error, "cannot run '%s' from PATH; put ./ or its interpreter before it",
                          arguments->program[0]);
    return fail_errno(error, "cannot run '%s'", arguments->program[0]);
}
