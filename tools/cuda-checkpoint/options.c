#include "tools/cuda-checkpoint/options.h"

#include <ctype.h>
#include <getopt.h>
#include <strings.h>

#include "common/settings/parse_values.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/cli/parse_arguments.h"
#include "tools/snapctl/gpu/devices.h"

const char *const action_names[] = {
    [TASK_LOCK] = "lock",
    [TASK_CHECKPOINT] = "checkpoint",
    [TASK_RESTORE] = "restore",
    [TASK_UNLOCK] = "unlock",
};

/* A flag that only names a task has that task as its value. */
static const struct option flags[] = {
    {"action", required_argument, NULL, 'a'},
    {"device-map", required_argument, NULL, 'd'},
    {"get-restore-tid", no_argument, NULL, TASK_GET_RESTORE_TID},
    {"get-state", no_argument, NULL, TASK_GET_STATE},
    {"help", no_argument, NULL, 'h'},
    {"launch-job", no_argument, NULL, 'j'},
    {"pid", required_argument, NULL, 'p'},
    {"timeout", required_argument, NULL, 't'},
    {"toggle", no_argument, NULL, TASK_TOGGLE},
    {0},
};

void options_print_help(void) {
    (void)puts(
        "Takes a process off the GPU and puts it back. From gpusnap " GPUSNAP_VERSION ".\n"
        "A process that runs without libgpusnap.so is left to the driver's own checkpoint.\n"
        "\n"
        "Usage: cuda-checkpoint OPERATION --pid PID [OPTION...]\n"
        "       cuda-checkpoint -j|--launch-job COMMAND [ARGUMENT...]\n"
        "\n"
        "Operations:\n"
        "  --get-state           Print running, locked, checkpointed or failed\n"
        "  --action lock         Let queued GPU work end, and hold new CUDA calls\n"
        "  --action checkpoint   Save a locked process's GPU state, and free the GPU\n"
        "  --action restore      Take the GPU back; the process is then locked\n"
        "  --action unlock       Let CUDA calls through again\n"
        "  --toggle              Lock and checkpoint, or restore and unlock\n"
        "  --get-restore-tid     Print the id of the driver's restore thread\n"
        "\n"
        "Options:\n"
        "  -p, --pid PID         The process; its children are left alone\n"
        "  -t, --timeout MS      Give up on a lock after this long; by default, never\n"
        "  -d, --device-map MAP  Restore onto other GPUs: OLD=NEW,... by UUID, for every GPU\n"
        "  -h, --help            Print this");
}

static int choose(struct options *options, enum task task) {
    if (options->task && options->task != task)
        return fail(OUTCOME_USAGE, "give one operation at a time");
    options->task = task;
    return 0;
}

static int choose_action(struct options *options, const char *text) {
    for (enum task task = TASK_LOCK; task <= TASK_UNLOCK; task++)
        if (strcasecmp(text, action_names[task]) == 0)
            return choose(options, task);
    return fail(OUTCOME_USAGE, "'%s' is not an action; try lock, checkpoint, restore or unlock",
                text);
}

/* A bare number is milliseconds here, though snapctl reads it as seconds. */
static int parse_timeout(const char *text, unsigned *ret_ms) {
    AUTO_FREE char *with_unit = text_format("%s%s", text, strpbrk(text, "smhSMH") ? "" : "ms");
    uint64_t ms;
    if (parse_duration(with_unit, &ms) < 0)
        return fail(OUTCOME_USAGE, "'%s' is not a timeout; give milliseconds, such as 5000", text);
    *ret_ms = (unsigned)MIN(ms, UINT_MAX);
    return 0;
}

static int parse_device_map(const char *text, struct options *options) {
    AUTO_FREE char *copy = must(strdup(text));
    for (char *rest = copy; rest && *rest;) {
        if (options->pair_count == COUNT_OF(options->pairs))
            return fail(OUTCOME_USAGE, "the device map has more than %d GPUs", CONTROL_GPUS_MAX);
        CUcheckpointGpuPair *pair = &options->pairs[options->pair_count++];
        char *to = strsep(&rest, ","), *from = strsep(&to, "=");
        if (!to || !uuid_parse(from, (struct gpu_uuid *)&pair->oldUuid) ||
            !uuid_parse(to, (struct gpu_uuid *)&pair->newUuid))
            return fail(OUTCOME_USAGE,
                        "'%s' is not a device map; give OLD=NEW,... with the whole UUIDs that "
                        "`nvidia-smi -L` prints",
                        text);
    }
    return 0;
}

static int take_flag(int flag, const char *word, struct options *options) {
    switch (flag) {
    case 'a':
        return choose_action(options, optarg);
    case 'd':
        return parse_device_map(optarg, options);
    case 'p':
        return parse_pid(optarg, &options->pid);
    case 't':
        return parse_timeout(optarg, &options->timeout_ms);
    case ':':
        return fail(OUTCOME_USAGE, "%s needs a value", word);
    case '?':
        return isgraph(optopt) ? fail(OUTCOME_USAGE, "there is no option -%c", optopt)
                               : fail(OUTCOME_USAGE, "there is no option %s", word);
    default:
        return choose(options, (enum task)flag);
    }
}

int options_parse(int argc, char **argv, struct options *ret_options) {
    *ret_options = (struct options){0};
    for (int flag; (flag = getopt_long(argc, argv, "+:a:d:hjp:t:", flags, NULL)) != -1;) {
        if (flag == 'h') {
            ret_options->task = TASK_HELP;
            return 0;
        }
        if (flag == 'j') {
            optind += optind < argc && strcmp(argv[optind], "--") == 0;
            ret_options->command = argv + optind;
            if (optind == argc)
                return fail(OUTCOME_USAGE, "--launch-job needs a command");
            return choose(ret_options, TASK_LAUNCH_JOB);
        }
        TRY(take_flag(flag, argv[optind - 1], ret_options));
    }
    if (optind < argc)
        return fail(OUTCOME_USAGE, "'%s' belongs to no option", argv[optind]);
    if (!ret_options->task)
        return fail(OUTCOME_USAGE, "give an operation, such as --toggle or --get-state");
    if (!ret_options->pid)
        return fail(OUTCOME_USAGE, "name the process with --pid");
    if (ret_options->pair_count && ret_options->task != TASK_RESTORE &&
        ret_options->task != TASK_TOGGLE)
        return fail(OUTCOME_USAGE, "--device-map is only for a restore");
    return 0;
}
