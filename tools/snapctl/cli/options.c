/* The table of options, and the reading of their values. */
#include "common/base/failure.h"
#include "common/settings/settings.h"
#include "tools/snapctl/cli/arguments.h"
#include "tools/snapctl/process/wait_until_ready.h"

static int check_pid(const char *value) {
    pid_t pid;
    return parse_pid(value, &pid);
}

static int check_signal(const char *value) {
    int signal;
    return parse_signal(value, &signal);
}

static int check_signal_action(const char *value) {
    enum signal_action action;
    return parse_signal_action(value, &action);
}

static int check_log_level(const char *value) {
    enum log_level level;
    return parse_log_level(value, &level);
}

static int check_arena(const char *value) {
    uint64_t address, size;
    return parse_arena(value, &address, &size);
}

static int check_duration(const char *value) {
    uint64_t duration_ms;
    return parse_duration(value, &duration_ms);
}

static int check_idle(const char *value) {
    uint64_t idle_ms;
    return parse_idle(value, &idle_ms);
}

static int check_pool(const char *value) {
    char name[POOL_NAME_SIZE];
    return parse_pool(value, name);
}

static int check_path(const char *value) {
    char path[PATH_MAX];
    return parse_path(value, path);
}

static int check_engine(const char *value) {
    char name[16];
    return value[strspn(value, " ")] ? parse_engine(value, name) : 0;
}

static int check_codec(const char *value) {
    enum codec codec;
    return parse_codec(value, &codec);
}

static int check_limit(const char *value) {
    uint64_t bytes;
    return parse_limit(value, &bytes);
}

static int check_size(const char *value) {
    uint64_t bytes;
    TRY(parse_size(value, &bytes));
    /* A missing unit would cost every snapshot. 0 and 1 plainly mean as little as can be. */
    if (bytes > 1 && bytes < 1000 && !strpbrk(value, "bBkK"))
        return fail(OUTCOME_USAGE, "'%s' has no unit; add one, such as G, or B for bytes", value);
    return 0;
}

static int check_keep(const char *value) {
    uint64_t count;
    return parse_keep(value, &count);
}

static int check_reading(const char *value) {
    enum reading reading;
    return parse_reading(value, &reading);
}

static int check_release(const char *value) {
    if (*value < '1' || *value > '9' || value[strspn(value, "0123456789.")])
        return fail(OUTCOME_USAGE, "'%s' is not a driver's version, such as 580.178.04", value);
    return 0;
}

static int check_assignment(const char *value) {
    if (*value == '=' || !strchr(value, '='))
        return fail(OUTCOME_USAGE, "'%s' is not of the form KEY=VALUE", value);
    return 0;
}

const struct option_spec option_specs[OPTION_COUNT] = {
    [OPTION_LEAVE_RUNNING] = {"leave-running", NULL, "let the program run on afterwards", NULL,
                              NULL},
    [OPTION_WHEN_READY] = {"when-ready", "URL", "first wait until this answers", NULL,
                           ready_check_url},
    [OPTION_INCLUDE] = {"include", "PATH", "a file or folder to take along; may be repeated", NULL,
                        check_path},
    [OPTION_LISTEN] = {"listen", "ADDR", "where to listen: PORT or HOST:PORT", NULL, NULL},
    [OPTION_TO] = {"to", "ADDR", "where the dumped program listens", NULL, NULL},
    [OPTION_HEALTH] = {"health", "ADDR", "where to answer probes and /metrics", NULL, NULL},
    [OPTION_QUEUE] = {"queue", "COUNT", "how many connections may wait (default 1024)", NULL, NULL},
    [OPTION_REMOTE] = {"remote", "REMOTE", "list what has been pushed there", NULL, NULL},
    [OPTION_TRANSFERS] = {"transfers", "COUNT", "how many files move at once (default 8)", NULL,
                          NULL},
    [OPTION_RCLONE] = {"rclone", "PROGRAM", "the rclone program (default rclone)", "GPUSNAP_RCLONE",
                       NULL},
    [OPTION_WAKE_ON_USE] = {"wake-on-use", NULL, "let its next use of the GPU resume it", NULL,
                            NULL},
    [OPTION_IDLE] = {"idle", "TIME", "free the GPU after this long without use", "GPUSNAP_IDLE",
                     check_idle},
    [OPTION_POOL] = {"pool", "NAME", "take turns on the GPU with this pool's members",
                     "GPUSNAP_POOL", check_pool},
    [OPTION_FOREGROUND] = {"foreground", NULL, "wait for the program, and exit as it does", NULL,
                           NULL},
    [OPTION_RESTORE] = {"restore", "TAG", "restore this instead, if this host can", NULL, NULL},
    [OPTION_SET] = {"set", "KEY=VALUE", "a value for the program's dump(); may be repeated", NULL,
                    check_assignment},
    [OPTION_DEVICE] = {"device", "GPU", "the GPU to restore onto: an index or a UUID", NULL, NULL},
    [OPTION_DRIVER] = {"driver", "VERSION", "judge by this driver, not this host's", NULL,
                       check_release},
    [OPTION_CRIU] = {"criu", "PROGRAM", "the criu program (default criu)", "GPUSNAP_CRIU", NULL},
    [OPTION_INTO] = {"into", "PID", "the live process to roll back", NULL, check_pid},
    [OPTION_FORCE] = {"force", NULL, "accept that host memory is not rolled back", NULL, NULL},
    [OPTION_ENGINE] = {"engine", "NAME", "auto (the default), replay, driver or memory", NULL,
                       check_engine},
    [OPTION_COMPRESS] = {"compress", "CODEC", "auto (the default), none, lz4, zstd or floats",
                         "GPUSNAP_COMPRESS", check_codec},
    [OPTION_RAM] = {"ram", "SIZE", "host memory to keep device memory in (default 0)",
                    "GPUSNAP_RAM", check_limit},
    [OPTION_SPARE] = {"spare", "SIZE", "the most GPU memory that a snapshot borrows",
                      "GPUSNAP_SPARE", check_limit},
    [OPTION_IO] = {"io", "WAY", "auto (the default), cached, direct or cufile", "GPUSNAP_IO",
                   check_reading},
    [OPTION_VERIFY] = {"verify", NULL, "first reread every stored chunk that is relied on", NULL,
                       NULL},
    [OPTION_REPLAY] = {"replay", NULL, "also rebuild each snapshot in a fresh context", NULL, NULL},
    [OPTION_KEEP_LAST] = {"keep-last", "COUNT", "keep so many of each tag, or of each process",
                          NULL, check_keep},
    [OPTION_MAX_SIZE] = {"max-size", "SIZE", "forget the oldest until the rest fit in this", NULL,
                         check_size},
    [OPTION_DRY_RUN] = {"dry-run", NULL, "only say what would happen", NULL, NULL},
    [OPTION_KEEP] = {"keep", "COUNT", "how many of its snapshots to keep (default all)",
                     "GPUSNAP_KEEP", check_keep},
    [OPTION_TAG] = {"tag", "TAG", "a name to find the snapshots by", "GPUSNAP_TAG", check_tag},
    [OPTION_SIGNAL] = {"signal", "SIGNAL", "the trigger signal, or none (default USR2)",
                       "GPUSNAP_SIGNAL", check_signal},
    [OPTION_ON_SIGNAL] = {"on-signal", "ACTION", "snapshot (default), suspend, dump or dump-exit",
                          "GPUSNAP_ON_SIGNAL", check_signal_action},
    [OPTION_LOG] = {"log", "LEVEL", "error, warn (the default), info or debug", "GPUSNAP_LOG",
                    check_log_level},
    [OPTION_ARENA] = {"arena", "ADDRESS[,SIZE]", "where device memory is placed", "GPUSNAP_ARENA",
                      check_arena},
    [OPTION_TIMEOUT] = {"timeout", "SECONDS", "how long to wait for the program (default 30)", NULL,
                        check_duration},
    [OPTION_STORE] = {"store", "DIR", "the folder that holds the snapshots", "GPUSNAP_STORE",
                      check_path},
    [OPTION_JSON] = {"json", NULL, "print one JSON document", NULL, NULL},
    [OPTION_HELP] = {"help", NULL, "explain the command", NULL, NULL},
    [OPTION_VERSION] = {"version", NULL, "print the version", NULL, NULL},
};
