/* The tables of commands and options, which drive parsing, help and the manual. What is too long
 * for help is in tools/manual/commands.md.in and settings.md.in. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define OPERANDS_MAX 3
#define FORMS_MAX 3
#define EXAMPLES_MAX 3
#define EXIT_CODE_COUNT 7

enum option_id {
    OPTION_LEAVE_RUNNING,
    OPTION_WHEN_READY,
    OPTION_INCLUDE,
    OPTION_LISTEN,
    OPTION_TO,
    OPTION_HEALTH,
    OPTION_QUEUE,
    OPTION_CONFIG,
    OPTION_REPLICAS,
    OPTION_CONCURRENCY,
    OPTION_SUSPEND_AFTER,
    OPTION_SOCKET,
    OPTION_QUOTA,
    OPTION_REMOTE,
    OPTION_FROM,
    OPTION_TRANSFERS,
    OPTION_RCLONE,
    OPTION_WAKE_ON_USE,
    OPTION_IDLE,
    OPTION_POOL,
    OPTION_SINGLE_HOST,
    OPTION_FOREGROUND,
    OPTION_RESTORE,
    OPTION_IGNORE,
    OPTION_SET,
    OPTION_DEVICE,
    OPTION_PORT,
    OPTION_DRIVER,
    OPTION_CRIU,
    OPTION_INTO,
    OPTION_FORCE,
    OPTION_ENGINE,
    OPTION_COMPRESS,
    OPTION_RAM,
    OPTION_SPARE,
    OPTION_IO,
    OPTION_VERIFY,
    OPTION_REPLAY,
    OPTION_KEEP_LAST,
    OPTION_MAX_SIZE,
    OPTION_DRY_RUN,
    OPTION_REMOVE,
    OPTION_TAG,
    OPTION_KEEP,
    OPTION_SIGNAL,
    OPTION_ON_SIGNAL,
    OPTION_LOG,
    OPTION_ARENA,
    OPTION_TIMEOUT,
    OPTION_STORE,
    OPTION_JSON,
    OPTION_VERBOSE,
    OPTION_HELP,
    OPTION_VERSION,
    OPTION_COUNT,
};

#define OPTION_BIT(name) (1ULL << OPTION_##name)

#define FROM_OPTIONS (OPTION_BIT(FROM) | OPTION_BIT(TRANSFERS) | OPTION_BIT(RCLONE))

/* The settings that only a program about to start can take. */
#define LAUNCH_OPTIONS                                                                             \
    (OPTION_BIT(TAG) | OPTION_BIT(SIGNAL) | OPTION_BIT(ON_SIGNAL) | OPTION_BIT(LOG) |              \
     OPTION_BIT(ARENA) | OPTION_BIT(CRIU) | OPTION_BIT(COMPRESS) | OPTION_BIT(RAM) |               \
     OPTION_BIT(SPARE) | OPTION_BIT(IO) | OPTION_BIT(IDLE) | OPTION_BIT(POOL) | OPTION_BIT(KEEP) | \
     OPTION_BIT(SINGLE_HOST))

struct option_spec {
    const char *name;
    const char *value; /* what help calls its value; NULL if it takes none */
    const char *help;
    const char *variable;            /* the setting that it stands for, or NULL */
    int (*check)(const char *value); /* or NULL */
};

enum program_place {
    PROGRAM_NONE,
    PROGRAM_AT_ONCE, /* from the first word that is not an option */
    PROGRAM_AFTER_DASHES,
};

struct arguments;

struct command {
    const char *name;
    int (*run)(const struct arguments *arguments);
    const char *operands[OPERANDS_MAX];
    size_t required; /* how many of the operands */
    bool repeats;    /* its one operand may be given many times */
    bool only_reads; /* the store, so one that --store names must exist */
    enum program_place program;
    uint64_t options; /* beside those that every command takes */
    const char *forms[FORMS_MAX];
    const char *summary, *description;
    struct example {
        const char *line, *meaning;
    } examples[EXAMPLES_MAX];
};

extern const struct option_spec option_specs[OPTION_COUNT];

/* Ends with an entry that has no name. */
extern const struct command commands[];

extern const char *const exit_meanings[EXIT_CODE_COUNT];

/* With NULL, whether every command takes the option. */
bool command_takes(const struct command *command, enum option_id option);

/* Fails with a suggestion. */
int command_find(const char *name, const struct command **ret_command);

/* With NULL, prints the list of commands. */
void help_print(const struct command *command);

int command_run(const struct arguments *arguments);
int command_ps(const struct arguments *arguments);
int command_status(const struct arguments *arguments);
int command_snapshot(const struct arguments *arguments);
int command_suspend(const struct arguments *arguments);
int command_resume(const struct arguments *arguments);
int command_dump(const struct arguments *arguments);
int command_restore(const struct arguments *arguments);
int command_serve(const struct arguments *arguments);
int command_agent(const struct arguments *arguments);
int command_metrics(const struct arguments *arguments);
int command_push(const struct arguments *arguments);
int command_pull(const struct arguments *arguments);
int command_list(const struct arguments *arguments);
int command_show(const struct arguments *arguments);
int command_log(const struct arguments *arguments);
int command_diff(const struct arguments *arguments);
int command_cat(const struct arguments *arguments);
int command_verify(const struct arguments *arguments);
int command_tag(const struct arguments *arguments);
int command_du(const struct arguments *arguments);
int command_forget(const struct arguments *arguments);
int command_prune(const struct arguments *arguments);
int command_doctor(const struct arguments *arguments);
int command_get_criu(const struct arguments *arguments);
int command_help(const struct arguments *arguments);
