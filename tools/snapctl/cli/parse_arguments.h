/* Reads the command line. */
#pragma once

#include <limits.h>

#include "tools/snapctl/cli/command_table.h"
#include "tools/snapctl/client/job.h"
#include "tools/snapctl/remote/remote.h"

#define REPEATS_MAX 256

/* The strings are those of argv, but that each ID and TAG is in a tag's normal form. */
struct arguments {
    const struct command *command;     /* NULL only with --help or --version */
    const char *options[OPTION_COUNT]; /* NULL if not given; "" for one that takes no value */
    const char *operands[REPEATS_MAX]; /* NULL if not given */
    char **program;                    /* a command line to start, or NULL */
    const char *includes[REPEATS_MAX], *values[REPEATS_MAX]; /* each --include, and each --set */
    char operand_names[REPEATS_MAX][SNAPSHOT_TAG_SIZE];
    char option_names[OPTION_COUNT][SNAPSHOT_TAG_SIZE];
    const char *ignored[REPEATS_MAX]; /* each --ignore */
    const char *ports[REPEATS_MAX];   /* each --port */
    const char *listens[REPEATS_MAX]; /* each --listen */
    size_t listen_count, include_count, value_count, ignored_count, port_count;
};

/* Fills in what it can even when it fails, so that the error can honour --json. */
int arguments_parse(int argc, char **argv, struct arguments *ret_arguments);

/* The option's value, or NULL if it is absent or blank. */
const char *arguments_value(const struct arguments *arguments, enum option_id option);

/* --store, or else the default store. For a command that only reads, --store must exist. For one
 * that is about a dump which an agent has, it is the agent's. */
int arguments_store(const struct arguments *arguments, char ret_path[PATH_MAX]);

/* The same for a command that makes or restores dumps. With an agent, it is always the agent's, and
 * options that only root may choose are refused. */
int arguments_dump_store(const struct arguments *arguments, char ret_path[PATH_MAX]);

int arguments_timeout(const struct arguments *arguments, uint64_t *ret_ms);

/* The job of the process that `pid_text` names, with the timeout, store, tag and engine given. */
int arguments_job(const struct arguments *arguments, const char *pid_text, struct job *ret_job);

/* Fills in the tag, engine, store, --compress and --ram, where they are given. */
int arguments_request(const struct arguments *arguments, struct request *request);

/* Prepares the remote that `text` names, with the options given for it. */
int arguments_remote(const struct arguments *arguments, const char *text, struct remote *remote);

int parse_pid(const char *text, pid_t *ret_pid);
int parse_count(enum option_id option, const char *text, unsigned most, unsigned *ret_count);

int parse_engine(const char *text, char ret_name[16]);
