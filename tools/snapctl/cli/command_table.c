#include "tools/snapctl/cli/command_table.h"

#include "common/base/failure.h"
#include "tools/snapctl/base/text.h"

#define COMMON_OPTIONS                                                                             \
    (OPTION_BIT(STORE) | OPTION_BIT(JSON) | OPTION_BIT(VERBOSE) | OPTION_BIT(HELP) |               \
     OPTION_BIT(VERSION))

#define PRUNING_OPTIONS (OPTION_BIT(KEEP_LAST) | OPTION_BIT(MAX_SIZE) | OPTION_BIT(DRY_RUN))

const struct command commands[] = {
    {
        .name = "run",
        .run = command_run,
        .program = PROGRAM_AT_ONCE,
        .options = LAUNCH_OPTIONS | OPTION_BIT(RESTORE) | OPTION_BIT(SET) | OPTION_BIT(DEVICE) |
                   OPTION_BIT(IGNORE) | OPTION_BIT(DRY_RUN) | OPTION_BIT(TIMEOUT) | FROM_OPTIONS |
                   OPTION_BIT(WHEN_READY),
        .forms = {"COMMAND...", "--restore TAG COMMAND..."},
        .summary = "Start a program with gpusnap loaded",
        .description =
            "Becomes COMMAND, with libgpusnap.so added to LD_PRELOAD, so the pid stays\n"
            "the same. Options end where COMMAND begins.\n\n"
            "With --restore, runs a copy of TAG's newest dump in the foreground, if\n"
            "that is of the same command, variables and inputs. Otherwise it says why,\n"
            "and starts COMMAND with that tag. A program that dumps on a signal\n"
            "would lose its progress, so it is never started cold while it has a dump.\n\n"
            "With --when-ready too, a cold start is dumped once ready, and runs on.",
        .examples = {{"run python serve.py &", "start a server that can be suspended"},
                     {"run --tag llama --on-signal suspend ./serve", "let SIGUSR2 free the GPU"},
                     {"run --restore warm python serve.py", "a container's entrypoint"}},
    },
    {
        .name = "ps",
        .run = command_ps,
        .summary = "List the processes that use the GPU under gpusnap",
        .description = "A process appears at its first cuInit. Root sees every user's.",
        .examples = {{"ps", "states and memory"}, {"ps --json | jq '.[].pid'", "only the pids"}},
    },
    {
        .name = "status",
        .run = command_status,
        .operands = {"PID"},
        .required = 1,
        .options = OPTION_BIT(TIMEOUT),
        .forms = {"PID"},
        .summary = "Show a process's state, memory and live objects",
        .description = "Covers PID and its descendants that use the GPU. Names the engine that\n"
                       "would suspend each, or what rules that out. Answers during an operation.",
        .examples = {{"status 4242", "see whether it can be suspended"}},
    },
    {
        .name = "snapshot",
        .run = command_snapshot,
        .operands = {"PID"},
        .required = 1,
        .options = OPTION_BIT(TAG) | OPTION_BIT(COMPRESS) | OPTION_BIT(TIMEOUT),
        .forms = {"PID"},
        .summary = "Save a process's GPU state while it runs on",
        .description = "Saves PID and its descendants that use the GPU, all or none. Only chunks\n"
                       "that the store lacks are copied. Succeeds once they are safe on disk.",
        .examples = {{"snapshot 4242 --tag warm", "save it under a name"},
                     {"snapshot 4242 --store /mnt/big", "save it to another store"}},
    },
    {
        .name = "suspend",
        .run = command_suspend,
        .operands = {"PID"},
        .required = 1,
        .options = OPTION_BIT(ENGINE) | OPTION_BIT(COMPRESS) | OPTION_BIT(RAM) |
                   OPTION_BIT(WAKE_ON_USE) | OPTION_BIT(VERIFY) | OPTION_BIT(TIMEOUT),
        .forms = {"PID"},
        .summary = "Save a process's GPU state and free the GPU",
        .description = "Suspends PID and its descendants that use the GPU, all or none. Their\n"
                       "CUDA calls wait until `snapctl resume`. If it fails, they keep running.",
        .examples = {{"suspend 4242", "free its GPU"},
                     {"suspend 4242 --wake-on-use", "free it until its next request"},
                     {"suspend 4242 --ram 16G", "resume at the speed of the bus"}},
    },
    {
        .name = "resume",
        .run = command_resume,
        .operands = {"PID"},
        .required = 1,
        .options = OPTION_BIT(TIMEOUT),
        .forms = {"PID"},
        .summary = "Give a suspended process its GPU back",
        .description = "Resumes PID and its descendants, all or none, with their memory at the\n"
                       "same addresses. If it fails, they stay suspended, ready for another try.",
        .examples = {{"resume 4242", "let it carry on"}},
    },
    {
        .name = "dump",
        .run = command_dump,
        .operands = {"PID"},
        .required = 1,
        .options = OPTION_BIT(TAG) | OPTION_BIT(LEAVE_RUNNING) | OPTION_BIT(WHEN_READY) |
                   OPTION_BIT(INCLUDE) | OPTION_BIT(ENGINE) | OPTION_BIT(COMPRESS) |
                   OPTION_BIT(CRIU) | OPTION_BIT(TIMEOUT),
        .forms = {"PID"},
        .summary = "Save a whole process tree, and end it",
        .description = "Saves PID and all its descendants with CRIU, which takes root or the\n"
                       "agent. They end only once the snapshot is safe on disk. If it fails, they\n"
                       "keep running.",
        .examples = {{"dump 4242 --tag warm", "save a warm server"},
                     {"dump 4242 --leave-running", "checkpoint a training job"},
                     {"dump $! --when-ready localhost:80/health", "wait until it serves"}},
    },
    {
        .name = "restore",
        .run = command_restore,
        .only_reads = true,
        .operands = {"ID"},
        .required = 1,
        .program = PROGRAM_AFTER_DASHES,
        .options = OPTION_BIT(FOREGROUND) | OPTION_BIT(SET) | OPTION_BIT(DEVICE) |
                   OPTION_BIT(PORT) | OPTION_BIT(INTO) | OPTION_BIT(FORCE) | OPTION_BIT(TIMEOUT) |
                   LAUNCH_OPTIONS | FROM_OPTIONS,
        .forms = {"ID", "ID --into PID --force", "ID -- COMMAND..."},
        .summary = "Start a copy of a dump, or put a snapshot into a program",
        .description =
            "Starts a copy of a dumped process, which takes root or the agent. Each copy\n"
            "has a PID namespace of its own, and the pid that is printed reaches it from\n"
            "here. It keeps the settings that its original had, such as the tag. With\n"
            "--from, the dump comes from a remote, and is restored while it is pulled.\n\n"
            "With --into, rolls back the device memory of a process that still has the\n"
            "same allocations. Its host memory is not rolled back, hence --force.\n\n"
            "With a COMMAND, acts as `snapctl run`, and the program's first cuInit replays\n"
            "the snapshot, with the same addresses and handles.",
        .examples = {{"restore warm", "serve again, without loading anything"},
                     {"restore warm --into 4242 --force", "undo changes to its device memory"},
                     {"restore latest -- ./solver", "start from saved GPU state"}},
    },
    {
        .name = "serve",
        .run = command_serve,
        .only_reads = true,
        .operands = {"ID"},
        .repeats = true,
        .program = PROGRAM_AFTER_DASHES,
        .options = OPTION_BIT(LISTEN) | OPTION_BIT(TO) | OPTION_BIT(HEALTH) | OPTION_BIT(QUEUE) |
                   OPTION_BIT(CONFIG) | OPTION_BIT(REPLICAS) | OPTION_BIT(CONCURRENCY) |
                   OPTION_BIT(SUSPEND_AFTER) | OPTION_BIT(WHEN_READY) | OPTION_BIT(POOL) |
                   OPTION_BIT(IDLE) | OPTION_BIT(SET) | OPTION_BIT(DEVICE) | OPTION_BIT(CRIU) |
                   OPTION_BIT(IO) | OPTION_BIT(TIMEOUT) | FROM_OPTIONS,
        .forms = {"ID... --listen ADDR...", "TAG --listen ADDR --when-ready URL -- COMMAND...",
                  "--config FILE"},
        .summary = "Hold ports, and run dumps only while they have traffic",
        .description =
            "Restores a copy of a dump at the first request to its port, and suspends\n"
            "others if the GPU is full. Ends the copy once it owes no reply, and has\n"
            "neither moved a byte nor used the GPU for --idle (default 60 s). When a\n"
            "tag comes to mean another dump, that takes over. Given a COMMAND, it makes\n"
            "a dump that is missing or stale. An address without a host means loopback.",
        .examples = {{"serve warm --listen 8080", "scale a server to zero"},
                     {"serve chat code --listen 8001 --listen 8002", "two models on one GPU"},
                     {"serve --config models.yaml --health 9000", "many, from a file"}},
    },
    {
        .name = "agent",
        .run = command_agent,
        .options = OPTION_BIT(SOCKET) | OPTION_BIT(QUOTA) | OPTION_BIT(REMOTE) |
                   OPTION_BIT(RCLONE) | OPTION_BIT(TRANSFERS) | OPTION_BIT(CRIU) |
                   OPTION_BIT(TIMEOUT),
        .summary = "Dump and restore for users who are not root",
        .description =
            "Root starts it once on a host. The other commands then use it unasked. Each\n"
            "owner has a store inside --store (default /var/lib/gpusnap/agent), and a\n"
            "folder in --remote. A copy gets no right that its caller lacks.",
        .examples = {{"agent --quota 500G", "serve this host's users"},
                     {"agent --remote s3://dumps/cluster", "let jobs move between hosts"}},
    },
    {
        .name = "metrics",
        .run = command_metrics,
        .only_reads = true,
        .options = OPTION_BIT(LISTEN) | OPTION_BIT(TIMEOUT),
        .summary = "Print metrics for Prometheus",
        .description =
            "Covers the processes that `snapctl ps` lists, and the store. It wakes none.\n"
            "One that is silent for --timeout, which here is 1 s by default, is unknown.",
        .examples = {{"metrics", "print them once"},
                     {"metrics --listen 9410", "answer scrapes of /metrics"}},
    },
    {
        .name = "push",
        .run = command_push,
        .only_reads = true,
        .operands = {"ID", "REMOTE"},
        .required = 2,
        .options = OPTION_BIT(TRANSFERS) | OPTION_BIT(RCLONE) | OPTION_BIT(TIMEOUT),
        .forms = {"ID REMOTE"},
        .summary = "Copy a snapshot to a folder or to object storage",
        .description = "REMOTE is a folder, s3://BUCKET/PATH, or NAME:PATH as rclone knows it.\n\n"
                       "Only what it lacks is sent, and the snapshot is listed there once it is\n"
                       "whole. If this is interrupted, run it again.",
        .examples = {{"push warm s3://models/llama", "share it with other hosts"},
                     {"push latest /mnt/shared/snaps", "copy it to a folder"}},
    },
    {
        .name = "pull",
        .run = command_pull,
        .operands = {"REMOTE", "ID"},
        .required = 1,
        .options = OPTION_BIT(TRANSFERS) | OPTION_BIT(RCLONE) | OPTION_BIT(TIMEOUT),
        .forms = {"REMOTE [ID]"},
        .summary = "Fetch a snapshot from a folder or from object storage",
        .description =
            "Fetches ID, by default the newest. Only what the store lacks is fetched, and\n"
            "the snapshot is listed once it has been verified. If this is interrupted,\n"
            "run it again.",
        .examples = {{"pull s3://models/llama warm", "get it ready for a restore"}},
    },
    {
        .name = "list",
        .run = command_list,
        .only_reads = true,
        .options =
            OPTION_BIT(DRIVER) | OPTION_BIT(REMOTE) | OPTION_BIT(RCLONE) | OPTION_BIT(TIMEOUT),
        .summary = "List the snapshots, oldest first",
        .description = "CHANGED is what differs from the same process's previous snapshot, and\n"
                       "STORED is all that the store grew by. Below, it names each dump that this\n"
                       "host cannot restore, and why.",
        .examples = {{"list --store /mnt/big", "look in another store"},
                     {"list --remote s3://models/llama", "see which of those suit this host"},
                     {"list --driver 590.48.01", "see what an upgrade could not restore"}},
    },
    {
        .name = "show",
        .run = command_show,
        .only_reads = true,
        .operands = {"ID"},
        .required = 1,
        .forms = {"ID"},
        .summary = "Describe a snapshot and its memory",
        .description = "Gives its origin, objects, allocations, pinned blocks and globals, and\n"
                       "draws what changed since the process's snapshot before it.",
        .examples = {{"show latest", "the newest snapshot"},
                     {"show warm --json | jq .allocations", "all of its allocations"}},
    },
    {
        .name = "log",
        .run = command_log,
        .only_reads = true,
        .operands = {"ID"},
        .required = 1,
        .forms = {"ID"},
        .summary = "Print the driver calls that would rebuild a snapshot",
        .description = "Only objects that were alive appear, each after those that it depends on.",
        .examples = {{"log latest | grep cuStream", "its streams"}},
    },
    {
        .name = "diff",
        .run = command_diff,
        .only_reads = true,
        .operands = {"ID", "second ID"},
        .required = 2,
        .forms = {"ID ID"},
        .summary = "Compare two snapshots",
        .description = "Lists the allocations, pinned blocks and globals that the second adds,\n"
                       "removes, resizes or changes, and draws a map of device memory. Changes\n"
                       "are counted in 64 KiB chunks.",
        .examples = {{"diff warm latest", "what changed since the warm-up"}},
    },
    {
        .name = "cat",
        .run = command_cat,
        .only_reads = true,
        .operands = {"ID", "ADDRESS", "SIZE"},
        .required = 2,
        .forms = {"ID ADDRESS [SIZE]"},
        .summary = "Write a snapshot's memory to standard output",
        .description = "Writes raw bytes from one allocation, global or pinned block, by default\n"
                       "to its end. `snapctl show` lists the addresses.",
        .examples = {{"cat latest 0x200000000000 64 | od -f", "its first 16 floats"},
                     {"cat latest 0x200000000000 > weights.bin", "a whole allocation"}},
    },
    {
        .name = "verify",
        .run = command_verify,
        .only_reads = true,
        .operands = {"ID"},
        .options = OPTION_BIT(REPLAY),
        .forms = {"[ID]"},
        .summary = "Rehash what is stored",
        .description = "Checks one snapshot, or all, and names each damaged address. Later\n"
                       "snapshots do not reuse a chunk that was found damaged. If the store has a\n"
                       "good copy of such a chunk, it is written over the bad one.",
        .examples = {{"verify", "check the whole store"},
                     {"verify latest --replay", "also prove that it loads on this GPU"}},
    },
    {
        .name = "tag",
        .run = command_tag,
        .only_reads = true,
        .operands = {"ID", "TAG"},
        .options = OPTION_BIT(REMOVE),
        .forms = {"ID NAME", "--remove NAME", ""},
        .summary = "Set, move, remove or list names of snapshots",
        .description =
            "A name goes wherever a tag does. It means that snapshot until it is moved, or\n"
            "until a later one is made with it as its --tag. Pruning keeps the named\n"
            "snapshot, and the one that the name meant before.",
        .examples = {{"tag v2 prod", "roll v2 out"},
                     {"tag 8d5f run7", "take a job back to an older dump"},
                     {"tag", "list the names, and what each meant before"}},
    },
    {
        .name = "du",
        .run = command_du,
        .only_reads = true,
        .summary = "Show what takes the store's space, and what can be reclaimed",
        .description = "NEEDS is all that a snapshot keeps on disk, and ALONE is what forgetting\n"
                       "only that one would free. A pack stays while any chunk in it is needed.",
        .examples = {{"du", "sizes, and the processes that use snapshots"}},
    },
    {
        .name = "forget",
        .run = command_forget,
        .operands = {"ID"},
        .repeats = true,
        .options = PRUNING_OPTIONS,
        .forms = {"ID...", "--keep-last COUNT", "--max-size SIZE"},
        .summary = "Take snapshots off the list",
        .description =
            "Refuses one that is named, or that a suspended process needs. One whose file\n"
            "is unreadable goes by its id. `snapctl prune` then frees the space.",
        .examples = {{"forget 8d5f 03ac", "two snapshots, by the start of their ids"},
                     {"forget --keep-last 3 --dry-run", "see which would go"}},
    },
    {
        .name = "prune",
        .run = command_prune,
        .options = PRUNING_OPTIONS | OPTION_BIT(TIMEOUT),
        .summary = "Free the space that no snapshot needs",
        .description =
            "With --keep-last or --max-size, first forgets old snapshots, but never one\n"
            "that is named or in use, nor the last whole dump of a tag or a process.\n"
            "It waits for running writers, works on a full disk, and is safe to interrupt.",
        .examples = {{"prune", "after `snapctl forget`"},
                     {"prune --keep-last 3", "keep three of each tag or process"},
                     {"prune --max-size 200G --dry-run", "see what would have to go"}},
    },
    {
        .name = "doctor",
        .run = command_doctor,
        .options = OPTION_BIT(DEVICE) | OPTION_BIT(CRIU),
        .operands = {"ID"},
        .forms = {"[ID]"},
        .summary = "Check what this host can do, or restore",
        .description =
            "Checks the library, driver, GPUs, arena, store, huge pages, CRIU and the\n"
            "route from the store to each GPU, and says how to mend each fault. With an\n"
            "ID, also whether it can be restored.",
        .examples = {{"doctor", "is this host ready?"}, {"doctor warm", "can it restore this?"}},
    },
    {
        .name = "get-criu",
        .run = command_get_criu,
        .operands = {"DIR"},
        .forms = {"[DIR]"},
        .summary = "Install CRIU, which dumps and restores need",
        .description =
            "Downloads Debian's CRIU, checks it against pinned hashes, and installs it in\n"
            "/opt/gpusnap. If sudo would not find this snapctl, it copies that there too.\n"
            "It calls sudo itself. With DIR, it only makes DIR/criu, for use with --criu.",
        .examples = {{"get-criu", "once after installing, and after each upgrade"}},
    },
    {
        .name = "help",
        .run = command_help,
        .operands = {"COMMAND"},
        .forms = {"[COMMAND]"},
        .summary = "Explain a command",
        .description = "The same as `snapctl COMMAND --help`.",
        .examples = {{"help restore", "its forms, options and examples"}},
    },
    {0},
};

const char *const exit_meanings[EXIT_CODE_COUNT] = {
    [OUTCOME_DONE] = "done",
    [OUTCOME_FAILED] = "failed",
    [OUTCOME_USAGE] = "wrong usage",
    [OUTCOME_REFUSED] = "refused; nothing changed",
    [OUTCOME_RETRY] = "timed out, or short of memory or disk; try again",
    [OUTCOME_DAMAGED] = "damaged data",
    [OUTCOME_MISSING] = "no such process or snapshot",
};

bool command_takes(const struct command *command, enum option_id option) {
    return (COMMON_OPTIONS | (command ? command->options : 0)) & 1ULL << option;
}

int command_find(const char *name, const struct command **ret_command) {
    struct suggestion suggestion = {.typed = name};
    for (const struct command *command = commands; command->name; command++) {
        if (strcmp(command->name, name) == 0) {
            *ret_command = command;
            return 0;
        }
        suggestion_offer(&suggestion, command->name);
    }
    static const char *const synonyms[][2] = {
        {"rm", "forget"},     {"remove", "forget"}, {"delete", "forget"}, {"checkpoint", "dump"},
        {"save", "dump"},     {"load", "restore"},  {"start", "run"},     {"pause", "suspend"},
        {"sleep", "suspend"}, {"wake", "resume"},
    };
    for (size_t i = 0; i < COUNT_OF(synonyms); i++)
        if (strcmp(name, synonyms[i][0]) == 0)
            suggestion.best = synonyms[i][1];
    if (suggestion.best)
        return fail(OUTCOME_USAGE, "'%s' is not a command; did you mean '%s'?", name,
                    suggestion.best);
    return fail(OUTCOME_USAGE, "'%s' is not a command", name);
}
