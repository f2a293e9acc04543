#include "tools/snapctl/process/input_variables.h"

#include <fnmatch.h>
#include <unistd.h>

#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/preload.h"

/* Each is a list of patterns. The start record has the working directory in place of PWD. */
static const char *const instance_variables[] = {
    "GPUSNAP_* RCLONE_*", /* which say how a dump is fetched */
    /* The host and its GPUs */
    "HOSTNAME HOST_IP HOST_NAME TMPDIR TMP",
    "*_VISIBLE_DEVICES GPU_DEVICE_ORDINAL ZE_AFFINITY_MASK",
    /* Kubernetes, and containers in the clouds */
    "KUBERNETES_* K8S_* POD_* MY_POD_* NODE_NAME NODE_IP MY_NODE_* container_uuid",
    "*_SERVICE_HOST *_SERVICE_PORT *_SERVICE_PORT_*",
    "*_PORT_[0-9]*_TCP* *_PORT_[0-9]*_UDP* *_PORT_[0-9]*_SCTP*",
    "ECS_* AWS_CONTAINER_* AWS_WEB_IDENTITY_TOKEN_FILE AZURE_FEDERATED_TOKEN_FILE",
    /* Schedulers and launchers */
    "SLURM_* _SLURM_* SLURMD_* SPANK_* SRUN_* SBATCH_* SALLOC_* PBS_* LSB_* PMI_* PMIX_*",
    "MASTER_ADDR MASTER_PORT TORCHELASTIC_*",
    /* systemd */
    "INVOCATION_ID JOURNAL_STREAM NOTIFY_SOCKET LISTEN_PID* LISTEN_FDS LISTEN_FDNAMES MAINPID",
    "MANAGERPID* SYSTEMD_EXEC_PID WATCHDOG_PID MEMORY_PRESSURE_*",
    /* A login and its shell */
    "_ PWD OLDPWD SHLVL PS1 PROMPT_COMMAND HISTFILE MAIL MOTD_SHOWN SUDO_* SSH_* KRB5CCNAME",
    "SHELL EDITOR VISUAL PAGER BROWSER LESSOPEN LESSCLOSE",
    "XDG_SESSION_* XDG_RUNTIME_DIR XDG_SEAT XDG_VTNR DBUS_SESSION_BUS_ADDRESS",
    /* A terminal */
    "TERM TERM_* TERMCAP TERMINFO COLORTERM COLORFGBG COLUMNS LINES LS_COLORS GPG_TTY TMUX TMUX_*",
    "STY WINDOW WINDOWID DISPLAY WAYLAND_DISPLAY XAUTHORITY LC_TERMINAL* VTE_VERSION WT_SESSION",
    "VSCODE_* ITERM_* KITTY_* KONSOLE_* GNOME_TERMINAL_* ALACRITTY_* WEZTERM_* ZELLIJ*",
};

static bool matches(const char *name, const char *patterns) {
    AUTO_FREE char *copy = must(strdup(patterns));
    for (char *rest = copy, *pattern; (pattern = strsep(&rest, " "));)
        if (fnmatch(pattern, name, 0) == 0)
            return true;
    return false;
}

bool variable_is_ignored(const char *name, const json_t *ignored) {
    bool found = false;
    for (size_t i = 0; i < COUNT_OF(instance_variables); i++)
        found |= matches(name, instance_variables[i]);
    /* This tells apart jobs with one command line, and stays the same when one is requeued. */
    found &= !matches(name, "SLURM_ARRAY_TASK_ID PBS_ARRAY_INDEX PBS_ARRAYID LSB_JOBINDEX");
    for (size_t i = 0; i < json_array_size(ignored); i++)
        found |= matches(name, json_string_value(json_array_get(ignored, i)) ?: "");
    return found;
}

bool variable_is_place(const char *name) {
    return !strstr(name, "MODEL") &&
           matches(name, "HOME *_HOME *_ROOT *PREFIX* PATH *[!_]PATH *LIBRARY_PATH *INCLUDE_PATH "
                         "XDG_* VIRTUAL_ENV CONDA_* SSL_CERT_DIR USER LOGNAME SCRATCH WORK");
}

static bool holds(const char *folder, const char *name) {
    AUTO_FREE char *path = text_format("%s/%s", folder, name);
    return access(path, F_OK) == 0;
}

/* An upgrade may move these. */
static bool is_of_gpusnap(const char *entry) {
    return strstr(entry, "gpusnap") &&
           (strstr(entry, LIBRARY_NAME) || strstr(entry, "share/gpusnap/python") ||
            holds(entry, LIBRARY_NAME) || (holds(entry, "snapctl") && !holds(entry, "python3")));
}

char *variable_own_value(const char *name, const char *value) {
    if (matches(name, "*_PORT") && matches(value, "tcp://[0-9[]* udp://[0-9[]* sctp://[0-9[]*"))
        return NULL;
    /* Some shells put the host's name there, and some servers take it for where to listen. */
    if (strcmp(name, "HOST") == 0 && !matches(value, "0.0.0.0 127.* localhost :: ::1"))
        return NULL;
    if (strcmp(name, "TEMP") == 0 && *value == '/') /* and not a temperature */
        return NULL;
    if (!matches(name, "PATH PYTHONPATH LD_PRELOAD LD_LIBRARY_PATH"))
        return must(strdup(value));
    AUTO_FREE char *copy = must(strdup(value)), *kept = allocate(strlen(value) + 2, 1);
    const char *separators = strcmp(name, "LD_PRELOAD") == 0 ? " :" : ":";
    char *end = kept;
    for (char *rest = copy, *entry; (entry = strsep(&rest, separators));)
        if (!is_of_gpusnap(entry))
            end += sprintf(end, ":%s", entry);
    return end > kept + 1 ? must(strdup(kept + 1)) : NULL;
}
