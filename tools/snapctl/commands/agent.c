/* `snapctl agent`: dumps and restores for users who are not root. */
#include <linux/magic.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "common/base/host_limits.h"
#include "common/settings/agent_socket.h"
#include "common/settings/parse_values.h"
#include "tools/snapctl/agent/listener.h"
#include "tools/snapctl/agent/request.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/preload.h"
#include "tools/snapctl/base/spawn.h"
#include "tools/snapctl/commands/exec_preloaded.h"
#include "tools/snapctl/criu/probe.h"
#include "tools/snapctl/serve/systemd.h"

#define DEFAULT_FOLDER "/var/lib/gpusnap/agent"
#define DEFAULT_QUOTA "256G"

static int read_settings(const struct arguments *arguments, struct agent_settings *settings) {
    TRY(parse_path(launch_setting(arguments, OPTION_SOCKET) ?: AGENT_SOCKET, settings->socket));
    TRY(parse_path(arguments_value(arguments, OPTION_STORE) ?: DEFAULT_FOLDER, settings->folder));
    TRY(parse_size(arguments->options[OPTION_QUOTA] ?: DEFAULT_QUOTA, &settings->quota_bytes));
    settings->remote = arguments_value(arguments, OPTION_REMOTE);
    settings->rclone = arguments_value(arguments, OPTION_RCLONE);
    if (!settings->remote)
        return 0;
    AUTO_REMOTE struct remote remote = REMOTE_CLOSED;
    TRY(arguments_remote(arguments, settings->remote, &remote));
    settings->remote_timeout_ms = remote.rclone.timeout_ms;
    settings->transfers = remote.transfers;
    return 0;
}

/* CRIU keeps what it learns of the kernel in /run, if that is in memory. It must not learn that
 * under the limits of whoever happens to call first. */
static void fill_criu_cache(const char *path) {
    struct statfs run;
    if (statfs("/run", &run) == 0 && run.f_type == TMPFS_MAGIC)
        (void)spawn_and_wait(
            (struct spawn){.path = path,
                           .words = (const char *[]){path, "--no-default-config", "check", NULL}},
            (char[FAILURE_TEXT_MAX]){0}, NULL);
}

/* A worker has another working directory. */
static int choose_criu(const struct arguments *arguments) {
    AUTO_FREE char *path = NULL;
    TRY(launch_choose_criu(arguments));
    TRY(criu_probe((char[32]){0}));
    TRY(criu_check_restoring(true));
    TRY(criu_find(&path));
    fill_criu_cache(path);
    return preload_set_variable(option_specs[OPTION_CRIU].variable, path);
}

int command_agent(const struct arguments *arguments) {
    struct agent_settings settings = {0};
    AUTO_CLOSE int socket = -1;
    if (geteuid() != 0)
        return fail(OUTCOME_REFUSED, "the agent needs root; an administrator starts it once");
    char dumpable[8];
    host_read("/proc/sys/fs", "suid_dumpable", dumpable, sizeof dumpable);
    if (*dumpable == '1')
        return fail(OUTCOME_REFUSED, "fs.suid_dumpable is 1, which would let a caller trace a copy "
                                     "that is still privileged; set it to 0 or 2");
    TRY(read_settings(arguments, &settings));
    TRY(choose_criu(arguments));
    TRY(agent_listen(&settings, &socket));
    if (output_is_json())
        print_json(json_pack("{so so}", "socket", json_text(settings.socket), "store",
                             json_text(settings.folder)));
    else
        print_line("Listening on %s; each owner may keep %s in %s", settings.socket,
                   size_text(settings.quota_bytes).text, settings.folder);
    TRY(output_flush());
    systemd_notify("READY=1");
    return agent_serve(&settings, socket);
}
