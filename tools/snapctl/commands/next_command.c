#include "tools/snapctl/commands/next_command.h"

#include <unistd.h>

#include "tools/snapctl/agent/client.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/commands/exec_preloaded.h"

void next_for_snapshot(const struct arguments *arguments, const char *store,
                       const struct snapshot_info *info, const char *name) {
    const char *id = *name && *name != '-' ? name : info->id;
    const char *criu = sudo_user() ? launch_setting(arguments, OPTION_CRIU)
                                   : arguments_value(arguments, OPTION_CRIU);
    if (info->kind == SNAPSHOT_PROCESS && (geteuid() == 0 || agent_has_store(store)))
        print_next(
            "restore it",
            (struct command_line){{"restore", id, criu ? "--criu" : NULL, criu}, .store = store});
    else
        print_next("see what it holds", (struct command_line){{"show", id}, .store = store});
}

void next_for_remote(const struct remote *remote, const struct snapshot_info *info,
                     const char *where) {
    const struct remote_address *address = &remote->address;
    /* The name lacks rclone's parameters, which may be secret. */
    bool is_whole =
        text_starts_with(address->name, "s3://") || strcmp(address->name, address->target) == 0;
    const char *name = is_whole ? address->name : "REMOTE";
    bool is_dump = info->kind == SNAPSHOT_PROCESS;
    AUTO_FREE char *purpose = text_format("%s it %s", is_dump ? "restore" : "fetch", where);
    if (is_dump)
        print_next(purpose, (struct command_line){{"restore", info->id, "--from", name},
                                                  .needs_root = true});
    else
        print_next(purpose, (struct command_line){.words = {"pull", name, info->id}});
}
