#include "tools/snapctl/cli/parse_arguments.h"

#include <errno.h>
#include <getopt.h>
#include <unistd.h>

#include "common/settings/parse_values.h"
#include "common/store/tag.h"
#include "tools/snapctl/agent/client.h"
#include "tools/snapctl/base/output.h"

#define DEFAULT_TIMEOUT "30"
#define TRANSFERS_DEFAULT "8"
#define TRANSFERS_MAX 256
#define FIRST_OPTION_CODE 256 /* above every short option */
#define WORD_CODE 1           /* getopt's code for a word that is not an option */

struct parser {
    struct arguments *arguments;
    bool named; /* the command's word has gone by */
    size_t operand_count;
};

static int refuse_option(const struct command *command, const char *word, int code) {
    if (code == ':')
        return fail(OUTCOME_USAGE, "%s needs a value", word);
    if (optopt >= FIRST_OPTION_CODE)
        return fail(OUTCOME_USAGE, "--%s takes no value",
                    option_specs[optopt - FIRST_OPTION_CODE].name);

    const char *start = word + strspn(word, "-");
    AUTO_FREE char *name = must(strndup(start, strcspn(start, "=")));
    struct suggestion suggestion = {.typed = name};
    for (enum option_id option = 0; option < OPTION_COUNT; option++)
        if (command_takes(command, option))
            suggestion_offer(&suggestion, option_specs[option].name);
    if (suggestion.best)
        return fail(OUTCOME_USAGE, "'%s' is not an option; did you mean --%s?", word,
                    suggestion.best);
    return fail(OUTCOME_USAGE, "'%s' is not an option", word);
}

/* `meaning` is what help calls the word. One that is too long for a tag stays as it is. */
static const char *normalized(const char *meaning, const char *word, char name[SNAPSHOT_TAG_SIZE]) {
    bool is_name = strcmp(meaning, "TAG") == 0 || strcmp(meaning, "ID") == 0 ||
                   strcmp(meaning, "second ID") == 0;
    return is_name && tag_normalize(word, name) ? name : word;
}

static int take_word(struct parser *parser, const char *word) {
    const struct command *command = parser->arguments->command;
    if (!parser->named) {
        parser->named = true;
        return command_find(word, &parser->arguments->command);
    }
    if (!command)
        return 0;
    if (parser->operand_count == REPEATS_MAX)
        return fail(OUTCOME_USAGE, "%s takes at most %d operands", command->name, REPEATS_MAX);
    if (!command->repeats &&
        (parser->operand_count == OPERANDS_MAX || !command->operands[parser->operand_count]))
        return fail(OUTCOME_USAGE, "%s did not expect '%s'%s", command->name, word,
                    command->program ? "; put -- before a program to start" : "");
    size_t place = parser->operand_count++;
    parser->arguments->operands[place] = normalized(command->operands[command->repeats ? 0 : place],
                                                    word, parser->arguments->operand_names[place]);
    return 0;
}

static int repeat(enum option_id option, const char **list, size_t *count) {
    const struct option_spec *spec = &option_specs[option];
    if (*count == REPEATS_MAX)
        return fail(OUTCOME_USAGE, "--%s can be given at most %d times", spec->name, REPEATS_MAX);
    list[(*count)++] = optarg;
    return spec->check(optarg) < 0 ? fail(OUTCOME_USAGE, "--%s: %s", spec->name, failure_text())
                                   : 0;
}

static int take_option(struct parser *parser, const char *word, int code) {
    if (code == 'h' || code == 'V')
        code = FIRST_OPTION_CODE + (code == 'h' ? OPTION_HELP : OPTION_VERSION);
    if (code < FIRST_OPTION_CODE)
        return refuse_option(parser->arguments->command, word, code);
    struct arguments *arguments = parser->arguments;
    enum option_id option = code - FIRST_OPTION_CODE;
    /* As when a shell variable was empty. */
    if (optarg && !strchr(word, '=') && text_starts_with(optarg, "--"))
        return fail(OUTCOME_USAGE, "%s needs a value; if that is %s, join them with =", word,
                    optarg);
    arguments->options[option] =
        optarg ? normalized(option_specs[option].value, optarg, arguments->option_names[option])
               : "";
    if (option == OPTION_INCLUDE)
        return repeat(option, arguments->includes, &arguments->include_count);
    if (option == OPTION_LISTEN)
        return repeat(option, arguments->listens, &arguments->listen_count);
    if (option == OPTION_PORT)
        return repeat(option, arguments->ports, &arguments->port_count);
    if (option == OPTION_IGNORE)
        return repeat(option, arguments->ignored, &arguments->ignored_count);
    return option == OPTION_SET ? repeat(option, arguments->values, &arguments->value_count) : 0;
}

static enum program_place program_place(const struct parser *parser) {
    return parser->arguments->command ? parser->arguments->command->program : PROGRAM_NONE;
}

/* Reads on past a mistake, to find --json, but reports the first. Leaves optind at what follows
 * the options. */
static int take_options(struct parser *parser, int argc, char **argv) {
    struct option table[OPTION_COUNT + 1] = {0};
    for (int i = 0; i < OPTION_COUNT; i++)
        table[i] = (struct option){option_specs[i].name, option_specs[i].value != NULL, NULL,
                                   FIRST_OPTION_CODE + i};

    AUTO_FREE char *mistake = NULL;
    optind = 0;
    for (int at = 1, code; (code = getopt_long(argc, argv, "-:hV", table, NULL)) >= 0;
         at = optind) {
        if (code == WORD_CODE && program_place(parser) == PROGRAM_AT_ONCE) {
            optind = at;
            break;
        }
        int result =
            code == WORD_CODE ? take_word(parser, argv[at]) : take_option(parser, argv[at], code);
        if (result < 0 && !mistake)
            mistake = must(strdup(failure_text()));
    }
    return mistake ? fail(OUTCOME_USAGE, "%s", mistake) : 0;
}

static int check_options(const struct arguments *arguments) {
    for (enum option_id option = 0; option < OPTION_COUNT; option++) {
        const struct option_spec *spec = &option_specs[option];
        const char *value = arguments->options[option];
        if (value && !command_takes(arguments->command, option))
            return fail(OUTCOME_USAGE, "%s does not take --%s%s", arguments->command->name,
                        spec->name,
                        option == OPTION_KEEP && command_takes(arguments->command, OPTION_KEEP_LAST)
                            ? "; did you mean --keep-last?"
                            : "");
        if (value && !*value && (option == OPTION_TAG || option == OPTION_RESTORE))
            return fail(OUTCOME_USAGE, "--%s: the tag is empty", spec->name);
        if (spec->variable) /* as with its variable, blank means unset */
            value = arguments_value(arguments, option);
        int result = value && spec->check ? spec->check(value) : 0;
        if (result < 0)
            return fail(-result, "--%s: %s", spec->name, failure_text());
    }
    return 0;
}

int arguments_parse(int argc, char **argv, struct arguments *ret_arguments) {
    *ret_arguments = (struct arguments){0};
    struct parser parser = {.arguments = ret_arguments};
    TRY(take_options(&parser, argc, argv));
    int next = optind;
    for (; next < argc && !program_place(&parser); next++)
        TRY(take_word(&parser, argv[next]));
    if (next < argc)
        ret_arguments->program = argv + next;

    const struct command *command = ret_arguments->command;
    if (ret_arguments->options[OPTION_HELP] || ret_arguments->options[OPTION_VERSION])
        return 0;
    if (!command)
        return fail(OUTCOME_USAGE, "no command was given");
    if (parser.operand_count < command->required)
        return fail(OUTCOME_USAGE, "the %s is missing: snapctl %s %s",
                    command->operands[parser.operand_count], command->name, command->forms[0]);
    if (command->program == PROGRAM_AT_ONCE && !ret_arguments->program)
        return fail(OUTCOME_USAGE, "the COMMAND is missing: snapctl %s %s", command->name,
                    command->forms[0]);
    return check_options(ret_arguments);
}

const char *arguments_value(const struct arguments *arguments, enum option_id option) {
    const char *value = arguments->options[option];
    if (value && !option_specs[option].value) /* as its variable would have it */
        return "1";
    return value && value[strspn(value, " \t\r\n")] ? value : NULL;
}

/* An exporter may start before the store's first snapshot, and reports it missing until then. */
static bool only_reads(const struct arguments *arguments) {
    if (arguments->options[OPTION_FROM] ||
        (arguments->command->run == command_metrics && arguments->options[OPTION_LISTEN]))
        return false;
    return arguments->command->only_reads || arguments->options[OPTION_DRY_RUN];
}

/* When the snapshot of that name was made: 0 if there is none, and 1 if it cannot be read. */
static uint64_t time_in(const char *path, const char *name) {
    CLEANUP(store_close_pointed) struct store *store = NULL;
    struct snapshot_info info;
    int result = store_open(path, STORE_READ, &store) < 0 ? -OUTCOME_MISSING
                                                          : store_find(store, name, &info);
    return result == 0 ? info.created_ns : result != -OUTCOME_MISSING;
}

/* A user's dumps are with the agent, and the other snapshots in that user's own store. */
static void prefer_agents_store(const struct arguments *arguments, char path[PATH_MAX]) {
    const struct command *command = arguments->command;
    const char *name = arguments->options[OPTION_REMOVE] ?: arguments->operands[0];
    bool takes_id = command->operands[0] && strcmp(command->operands[0], "ID") == 0;
    bool takes_all = command->run == command_tag || command->run == command_forget;
    char agents[PATH_MAX];
    if (!takes_id || !(name || takes_all) || arguments->program || arguments->options[OPTION_INTO])
        return;
    int result = agent_open_store(AGENT_BRIEF_MS, agents);
    if (result < 0)
        print_warning("going on without your dumps: %s", failure_text());
    else if (result == 0 && time_in(agents, name ?: "latest") > (name ? time_in(path, name) : 0))
        memcpy(path, agents, PATH_MAX);
}

int arguments_dump_store(const struct arguments *arguments, char ret_path[PATH_MAX]) {
    static const enum option_id roots[] = {OPTION_FROM, OPTION_RCLONE, OPTION_CRIU};
    uint64_t timeout_ms;
    if (!agent_is_set_up())
        return arguments_store(arguments, ret_path);
    for (size_t i = 0; i < COUNT_OF(roots); i++)
        if (arguments_value(arguments, roots[i]))
            return fail(OUTCOME_REFUSED,
                        "the agent takes no --%s from a caller; it has the "
                        "administrator's",
                        option_specs[roots[i]].name);
    TRY(arguments_timeout(arguments, &timeout_ms));
    TRY(agent_open_store(timeout_ms, ret_path));
    const char *store = arguments_value(arguments, OPTION_STORE);
    if (!store || agent_has_store(store))
        return 0;
    if (arguments->command->run != command_run)
        return fail(OUTCOME_REFUSED,
                    "the agent takes no --store from a caller; it keeps your dumps in %s",
                    ret_path);
    print_warning("the agent keeps your dumps by their tags alone, and --store gets only the other "
                  "snapshots");
    return 0;
}

int arguments_store(const struct arguments *arguments, char ret_path[PATH_MAX]) {
    const char *store = arguments_value(arguments, OPTION_STORE);
    TRY(store ? parse_path(store, ret_path) : default_store(ret_path));
    if (!store)
        prefer_agents_store(arguments, ret_path);
    else if (access(ret_path, F_OK) < 0)
        (void)agent_open_store(0, (char[PATH_MAX]){0});
    if (agent_has_store(ret_path))
        return 0;
    /* Or a typing mistake, or a disk that is not mounted, would pass for an empty store. */
    if (store && only_reads(arguments) && access(ret_path, F_OK) < 0 && errno == ENOENT)
        return fail(OUTCOME_MISSING,
                    "there is no store at %s; check --store, and that its disk is mounted",
                    ret_path);
    AUTO_FREE char *marker = text_format("%s/" REMOTE_MARKER_NAME, ret_path);
    if (access(marker, F_OK) == 0)
        return fail(OUTCOME_REFUSED,
                    "%s is a remote, not a store; `snapctl list --remote` and `pull` read it",
                    ret_path);
    return 0;
}

int arguments_timeout(const struct arguments *arguments, uint64_t *ret_ms) {
    const char *timeout = arguments->options[OPTION_TIMEOUT];
    return parse_duration(timeout ? timeout : DEFAULT_TIMEOUT, ret_ms);
}

int parse_pid(const char *text, pid_t *ret_pid) {
    char *end;
    long long number = strtoll(text, &end, 10);
    if (number <= 0 || number > INT_MAX || end[strspn(end, " \t\r\n")])
        return fail(OUTCOME_USAGE, "'%s' is not a process id; `snapctl ps` lists them", text);
    *ret_pid = (pid_t)number;
    return 0;
}

int parse_count(enum option_id option, const char *text, unsigned most, unsigned *ret_count) {
    char *end;
    long count = strtol(text, &end, 10);
    if (count < 1 || count > most || end[strspn(end, " \t\r\n")])
        return fail(OUTCOME_USAGE, "--%s: '%s' is not a number from 1 to %u",
                    option_specs[option].name, text, most);
    *ret_count = (unsigned)count;
    return 0;
}

int parse_engine(const char *text, char ret_name[16]) {
    static const char *const names[] = {"auto", "replay", "driver", "memory"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        if (strcasecmp(text, names[i]) == 0) {
            (void)snprintf(ret_name, 16, "%s", names[i]);
            return 0;
        }
    }
    return fail(OUTCOME_USAGE, "'%s' is not an engine; try auto, replay, driver or memory", text);
}

int arguments_request(const struct arguments *arguments, struct request *request) {
    const char *tag = arguments_value(arguments, OPTION_TAG);
    if (tag)
        COPY_TEXT(request->tag, tag);
    const char *engine = arguments_value(arguments, OPTION_ENGINE);
    if (engine)
        TRY(parse_engine(engine, request->engine));
    if (arguments_value(arguments, OPTION_STORE))
        TRY(arguments_store(arguments, request->store));

    const char *compress = arguments_value(arguments, OPTION_COMPRESS);
    const char *ram = arguments_value(arguments, OPTION_RAM);
    enum codec codec = CODEC_AUTO;
    if (compress)
        TRY(parse_codec(compress, &codec));
    request->saving.has_compress = compress != NULL;
    request->saving.compress = (uint8_t)codec;
    request->saving.has_ram = ram != NULL;
    return ram ? parse_limit(ram, &request->saving.ram_bytes) : 0;
}

int arguments_job(const struct arguments *arguments, const char *pid_text, struct job *ret_job) {
    pid_t pid;
    uint64_t timeout_ms;
    TRY(parse_pid(pid_text, &pid));
    TRY(arguments_timeout(arguments, &timeout_ms));
    *ret_job = job_new(timeout_ms);
    TRY(arguments_request(arguments, &ret_job->request));
    return job_add_tree(ret_job, pid);
}

int arguments_remote(const struct arguments *arguments, const char *text, struct remote *remote) {
    TRY(arguments_timeout(arguments, &remote->rclone.timeout_ms));
    const char *transfers = arguments->options[OPTION_TRANSFERS];
    TRY(parse_count(OPTION_TRANSFERS, transfers ? transfers : TRANSFERS_DEFAULT, TRANSFERS_MAX,
                    &remote->transfers));
    return remote_prepare(remote, text, arguments_value(arguments, OPTION_RCLONE));
}
