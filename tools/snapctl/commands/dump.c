/* `snapctl dump`: saves a whole process tree. */
#include <linux/magic.h>
#include <sys/vfs.h>

#include "common/settings/parse_values.h"
#include "tools/snapctl/agent/client.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/progress.h"
#include "tools/snapctl/commands/exec_preloaded.h"
#include "tools/snapctl/commands/next_command.h"
#include "tools/snapctl/criu/probe.h"
#include "tools/snapctl/process/dump.h"
#include "tools/snapctl/process/namespace_init.h"
#include "tools/snapctl/process/tree.h"
#include "tools/snapctl/process/wait_until_ready.h"
#include "tools/snapctl/snapshot/output_format.h"

static void warn_if_fleeting(const char *store) {
    struct statfs system = {0};
    (void)statfs(store_real_path(store), &system);
    if (system.f_type == TMPFS_MAGIC)
        print_warning(
            "the store %s is in memory, and will not outlast a reboot; --store names another",
            store);
    if (system.f_type == OVERLAYFS_SUPER_MAGIC)
        print_warning("the store %s is in the container's own layer, and will not outlast it; put "
                      "it on a volume",
                      store);
}

static void report(const struct arguments *arguments, const struct dumped *dumped,
                   uint64_t total_ns) {
    const struct snapshot_info *info = &dumped->info;
    warn_if_fleeting(dumped->store);
    if (output_is_json()) {
        json_t *document = describe_snapshot_json(info);
        json_put(document, "store", json_text(dumped->store));
        json_put(document, "total_s", json_seconds(total_ns));
        json_put(document, "phases", json_incref(dumped->phases));
        print_json(document);
        return;
    }
    print_line("Dumped process %d to snapshot %s (%s) in %s; it %s", dumped->root, info->id,
               size_text(info->device_bytes).text, duration_text(total_ns).text,
               arguments->options[OPTION_LEAVE_RUNNING] ? "runs on" : "has ended");
    print_line("  %s stored in %s", size_text(info->stored_bytes).text, dumped->store);
    if (output_is_verbose())
        print_line("  %s changed, with the %s engine", size_text(info->changed_bytes).text,
                   info->engine);
    print_phases(stdout, dumped->phases);
    next_for_snapshot(arguments, dumped->store, info, info->tag);
}

int command_dump(const struct arguments *arguments) {
    AUTO_FREE char(*paths)[PATH_MAX] = allocate(arguments->include_count, PATH_MAX);
    struct dump_options options = {
        .leave_running = arguments->options[OPTION_LEAVE_RUNNING] != NULL,
        .includes = paths,
        .include_count = arguments->include_count,
    };
    TRY(parse_pid(arguments->operands[0], &options.root));
    TRY(arguments_timeout(arguments, &options.timeout_ms));
    TRY(arguments_request(arguments, &options.request));
    for (size_t i = 0; i < arguments->include_count; i++)
        TRY(parse_path(arguments->includes[i], paths[i]));
    TRY(launch_choose_criu(arguments));
    if (agent_is_set_up())
        TRY(arguments_dump_store(arguments, options.request.store));
    if (arguments->options[OPTION_WHEN_READY]) {
        if (!criu_is_agents())
            TRY(criu_check_privilege()); /* without which the tree's sockets cannot be seen */
        TRY(ready_await(arguments->options[OPTION_WHEN_READY], options.root, options.timeout_ms));
        options.ready_port = ready_port(arguments->options[OPTION_WHEN_READY]);
    }

    struct init_settings settings = init_settings_of(tree_root(options.root));
    if (!*options.request.store)
        COPY_TEXT(options.request.store, settings.store);
    if (!*options.request.tag)
        COPY_TEXT(options.request.tag, settings.tag);

    uint64_t start_ns = monotonic_ns();
    AUTO_JSON json_t *phases = json_object();
    struct dumped dumped = {.phases = phases};
    progress_start("Dumping");
    TRY(dump_program(&options, &dumped));
    progress_stop();
    report(arguments, &dumped, monotonic_ns() - start_ns);
    return 0;
}
