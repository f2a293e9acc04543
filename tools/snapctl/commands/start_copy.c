#include "tools/snapctl/commands/start_copy.h"

#include <unistd.h>

#include "tools/snapctl/agent/client.h"
#include "tools/snapctl/base/command_line.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/progress.h"
#include "tools/snapctl/commands/exec_preloaded.h"
#include "tools/snapctl/gpu/io_path.h"
#include "tools/snapctl/process/foreground.h"
#include "tools/snapctl/process/helper.h"
#include "tools/snapctl/snapshot/output_format.h"

/* In the foreground, standard output is the program's, unless JSON is asked for. */
static void report(const struct copy *copy, bool foreground, uint64_t total_ns) {
    if (output_is_json()) {
        json_t *document = describe_snapshot_json(&copy->info);
        json_put(document, "pid", json_integer(copy->pid));
        json_put(document, "output", json_text(copy->output));
        json_put(document, "listeners", listener_addresses_json(&copy->listeners));
        json_put(document, "io", json_text(copy->io_path));
        json_put(document, "cufile_bytes", json_count(copy->cufile_bytes));
        json_put(document, "total_s", json_seconds(total_ns));
        json_put(document, "phases", json_incref(copy->phases));
        print_json(document);
        return;
    }
    FILE *file = foreground ? stderr : stdout;
    print_line_to(file, "Restored snapshot %s (%s) as process %d in %s", copy->info.id,
                  size_text(copy->info.device_bytes).text, copy->pid, duration_text(total_ns).text);
    AUTO_FREE char *addresses = listener_addresses_text(&copy->listeners, foreground);
    if (addresses && copy->output)
        print_line_to(file, "  it listens on %s; its output goes to %s", addresses, copy->output);
    else if (addresses)
        print_line_to(file, "  it listens on %s", addresses);
    else if (copy->output)
        print_line_to(file, "  its output goes to %s", copy->output);
    if (output_is_verbose())
        print_line_to(file, "  it runs %s", copy->info.command);
    print_phases(file, copy->phases);
    struct short_text pid = number_text((uint64_t)copy->pid);
    if (!foreground)
        print_next("suspend it", (struct command_line){.words = {"suspend", pid.text}});
}

int start_copy_options(const struct arguments *arguments, struct loader_options *ret_options) {
    *ret_options = (struct loader_options){
        .device = arguments_value(arguments, OPTION_DEVICE),
        .values = arguments->values,
        .value_count = arguments->value_count,
        .ports = arguments->ports,
        .port_count = arguments->port_count,
    };
    TRY(arguments_timeout(arguments, &ret_options->timeout_ms));
    TRY(io_path_find_reading(arguments_value(arguments, OPTION_IO), &ret_options->reading));
    return launch_choose_criu(arguments);
}

int start_copy_stream(const struct arguments *arguments, const char *store, struct stream *stream) {
    enum reading reading;
    TRY(io_path_find_reading(arguments_value(arguments, OPTION_IO), &reading));
    if (reading == READING_CUFILE)
        return fail(
            OUTCOME_USAGE,
            "cuFile reads only a store, so it does not go with --from; `snapctl pull` first");
    stream->store_path = store;
    return arguments_remote(arguments, arguments->options[OPTION_FROM], &stream->remote);
}

static int run_copy(const struct arguments *arguments, const char *store, const char *id,
                    bool foreground, struct copy blank) {
    uint64_t start_ns = monotonic_ns();
    struct loader_options options;
    AUTO_COPY struct copy copy = blank;
    TRY(start_copy_options(arguments, &options));
    /* Elsewhere a signal ends a restore that is under way. Pid 1 would never get it. */
    foreground_hold_signals(foreground && getpid() == 1);
    if (!foreground) /* or the program's first output would land behind it */
        progress_start("Restoring");
    TRY(restore_program(store, id, options, foreground, &copy));
    progress_stop();
    if (foreground) /* a pull may go on */
        progress_hide();
    foreground_hold_signals(foreground);
    if (!foreground)
        init_let_go(&copy.init);
    report(&copy, foreground, monotonic_ns() - start_ns);
    (void)fflush(stdout);
    if (!foreground)
        return 0;
    int code = foreground_wait(copy.pid, &copy.init);
    init_let_go(&copy.init); /* what it leaves behind lives on, as after any program */
    return code;
}

int start_copy(const struct arguments *arguments, const char *store, const char *id,
               bool foreground, struct copy copy) {
    int code = run_copy(arguments, store, id, foreground, copy);
    if (code >= 0 && foreground)
        helper_outlast_and_exit(code);
    return code;
}
