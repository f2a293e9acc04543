/* The table of options, and the reading of their values. */
#include "common/settings/parse_values.h"
#include "tools/snapctl/cli/parse_arguments.h"
#include "tools/snapctl/process/listeners.h"
#include "tools/snapctl/process/wait_until_ready.h"

/* Defines check_NAME(), which drops what parse_NAME() gives. */
#define CHECK_BY_PARSING(name, type)                                                               \
    static int check_##name(const char *value) {                                                   \
        type parsed;                                                                               \
        return parse_##name(value, &parsed);                                                       \
    }

CHECK_BY_PARSING(pid, pid_t)
CHECK_BY_PARSING(signal, int)
CHECK_BY_PARSING(signal_action, enum signal_action)
CHECK_BY_PARSING(log_level, enum log_level)
CHECK_BY_PARSING(duration, uint64_t)
CHECK_BY_PARSING(idle, uint64_t)
CHECK_BY_PARSING(codec, enum codec)
CHECK_BY_PARSING(limit, uint64_t)
CHECK_BY_PARSING(keep, uint64_t)
CHECK_BY_PARSING(reading, enum reading)

static int check_anything(const char *value) {
    (void)value;
    return 0;
}

static int check_arena(const char *value) {
    uint64_t address, size;
    return parse_arena(value, &address, &size);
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

static int check_size(const char *value) {
    uint64_t bytes;
    TRY(parse_size(value, &bytes));
    /* A missing unit would cost every snapshot. 0 and 1 plainly mean as little as can be. */
    if (bytes > 1 && bytes < 1000 && !strpbrk(value, "bBkK"))
        return fail(OUTCOME_USAGE, "'%s' has no unit; add one, such as G, or B for bytes", value);
    return 0;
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
    [OPTION_LEAVE_RUNNING] = {"leave-running", .help = "let the program run on afterwards"},
    [OPTION_WHEN_READY] = {"when-ready", "URL", "dump the program once this URL or port answers",
                           .check = ready_check_url},
    [OPTION_INCLUDE] = {"include", "PATH", "a file or folder to take along; may be repeated",
                        .check = check_path},
    [OPTION_LISTEN] = {"listen", "ADDR", "where to listen: PORT, HOST:PORT or unix:PATH",
                       .check = check_anything},
    [OPTION_TO] = {"to", "ADDR", .help = "the program's port, if its dump does not tell"},
    [OPTION_HEALTH] = {"health", "ADDR", .help = "where to answer probes and /metrics"},
    [OPTION_QUEUE] = {"queue", "COUNT", .help = "how many connections may wait (default 1024)"},
    [OPTION_CONFIG] = {"config", "FILE", .help = "a YAML file of models; SIGHUP rereads it"},
    [OPTION_REPLICAS] = {"replicas", "COUNT", .help = "the most copies of a model (default 1)"},
    [OPTION_CONCURRENCY] = {"concurrency", "COUNT",
                            .help = "requests to a copy before another starts (default 1)"},
    [OPTION_SUSPEND_AFTER] = {"suspend-after", "TIME",
                              .help = "free an idle copy's GPU (default half of --idle)"},
    [OPTION_SOCKET] = {"socket", "PATH", "where the agent listens", "GPUSNAP_AGENT", check_path},
    [OPTION_QUOTA] = {"quota", "SIZE", "what each owner may store (default 256G)",
                      .check = check_size},
    [OPTION_REMOTE] = {"remote", "REMOTE",
                       .help = "a folder or object storage that dumps are pushed to"},
    [OPTION_FROM] = {"from", "REMOTE", .help = "restore from this remote while downloading"},
    [OPTION_TRANSFERS] = {"transfers", "COUNT", .help = "how many files move at once (default 8)"},
    [OPTION_RCLONE] = {"rclone", "PROGRAM", "the rclone program (default rclone)",
                       .variable = "GPUSNAP_RCLONE"},
    [OPTION_WAKE_ON_USE] = {"wake-on-use", .help = "resume at the program's next use of the GPU"},
    [OPTION_IDLE] = {"idle", "TIME", "free the GPU after this long without use", "GPUSNAP_IDLE",
                     check_idle},
    [OPTION_POOL] = {"pool", "NAME", "take turns on the GPU with this pool's members",
                     "GPUSNAP_POOL", check_pool},
    [OPTION_SINGLE_HOST] = {"single-host", .help = "avoid multicast and InfiniBand, to allow dumps",
                            .variable = "GPUSNAP_SINGLE_HOST"},
    [OPTION_FOREGROUND] = {"foreground", .help = "wait for the program, and exit as it does"},
    [OPTION_RESTORE] = {"restore", "TAG",
                        .help = "restore this tag's dump of COMMAND, if there is one"},
    [OPTION_IGNORE] = {"ignore", "NAMES", "variables or files that may differ from the dump's",
                       "GPUSNAP_IGNORE", check_anything},
    [OPTION_SET] = {"set", "KEY=VALUE", "a value for the copy to read; may be repeated",
                    .check = check_assignment},
    [OPTION_DEVICE] = {"device", "GPUS", .help = "the GPUs to restore onto: indices or UUIDs"},
    [OPTION_PORT] = {"port", "OLD=NEW", "move a listener (0: any free); may be repeated",
                     .check = listeners_check_request},
    [OPTION_DRIVER] = {"driver", "VERSION", "check against this driver instead of the host's",
                       .check = check_release},
    [OPTION_CRIU] = {"criu", "PROGRAM", "the criu program (default get-criu's, or one in PATH)",
                     .variable = "GPUSNAP_CRIU"},
    [OPTION_INTO] = {"into", "PID", "the live process to roll back", .check = check_pid},
    [OPTION_FORCE] = {"force", .help = "accept that host memory is not rolled back"},
    [OPTION_ENGINE] = {"engine", "NAME", "auto (the default), replay, driver or memory",
                       .check = check_engine},
    [OPTION_COMPRESS] = {"compress", "CODEC", "auto (the default), none, lz4, zstd or floats",
                         "GPUSNAP_COMPRESS", check_codec},
    [OPTION_RAM] = {"ram", "SIZE", "host memory to keep device memory in (default 0)",
                    "GPUSNAP_RAM", check_limit},
    [OPTION_SPARE] = {"spare", "SIZE", "the most GPU memory that a snapshot borrows",
                      "GPUSNAP_SPARE", check_limit},
    [OPTION_IO] = {"io", "WAY", "auto (the default), cached, direct or cufile", "GPUSNAP_IO",
                   check_reading},
    [OPTION_VERIFY] = {"verify", .help = "reread even the chunks that a resume has just checked"},
    [OPTION_REPLAY] = {"replay", .help = "also rebuild each snapshot in a fresh context"},
    [OPTION_KEEP_LAST] = {"keep-last", "COUNT", "keep this many snapshots of each tag or process",
                          .check = check_keep},
    [OPTION_MAX_SIZE] = {"max-size", "SIZE", "forget the oldest until the rest fit in this",
                         .check = check_size},
    [OPTION_DRY_RUN] = {"dry-run", .help = "only say what would happen"},
    [OPTION_REMOVE] = {"remove", "TAG", "remove this name; its snapshot stays", .check = check_tag},
    [OPTION_KEEP] = {"keep", "COUNT", "how many snapshots to keep (default all)", "GPUSNAP_KEEP",
                     check_keep},
    [OPTION_TAG] = {"tag", "TAG", "a name to find the snapshots by", "GPUSNAP_TAG", check_tag},
    [OPTION_SIGNAL] = {"signal", "SIGNAL", "the trigger signal, or none (default USR2)",
                       "GPUSNAP_SIGNAL", check_signal},
    [OPTION_ON_SIGNAL] = {"on-signal", "ACTION", "snapshot (default), suspend, dump or dump-exit",
                          "GPUSNAP_ON_SIGNAL", check_signal_action},
    [OPTION_LOG] = {"log", "LEVEL", "error, warn (the default), info or debug", "GPUSNAP_LOG",
                    check_log_level},
    [OPTION_ARENA] = {"arena", "ADDRESS[,SIZE]", "where device memory is placed", "GPUSNAP_ARENA",
                      check_arena},
    [OPTION_TIMEOUT] = {"timeout", "SECONDS", "how long to wait for the program (default 30)",
                        .check = check_duration},
    [OPTION_STORE] = {"store", "DIR", "the folder that holds the snapshots", "GPUSNAP_STORE",
                      check_path},
    [OPTION_JSON] = {"json", .help = "print one JSON document"},
    [OPTION_VERBOSE] = {"verbose", .help = "also print details, and the time of each phase"},
    [OPTION_HELP] = {"help", .help = "explain the command"},
    [OPTION_VERSION] = {"version", .help = "print the version"},
};
