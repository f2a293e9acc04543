#include "tests/unit/snapctl/scratch.h"
#include "tools/snapctl/base/text.h"
#include "tools/snapctl/cli/parse_arguments.h"

static struct arguments arguments;

/* Splits at spaces, and stops where a shell would take over. */
static int parse(const char *line) {
    static char words[256], *argv[32];
    (void)snprintf(words, sizeof words, "snapctl %.*s", (int)strcspn(line, "|>&"), line);
    int argc = 0;
    for (char *rest = words, *word; (word = strsep(&rest, " "));)
        if (*word)
            argv[argc++] = word;
    argv[argc] = NULL;
    return arguments_parse(argc, argv, &arguments);
}

Test(arguments, options_go_anywhere) {
    ASSERT_DONE(parse("--json snapshot --tag=a 12 --timeout 2m"));
    cr_expect_str_eq(arguments.command->name, "snapshot");
    cr_expect_str_eq(arguments.operands[0], "12");
    cr_expect_str_eq(arguments.options[OPTION_TAG], "a");
    cr_expect_str_eq(arguments.options[OPTION_TIMEOUT], "2m");
    cr_expect(arguments.options[OPTION_JSON]);
}

Test(arguments, a_programs_options_are_its_own) {
    static const char *const lines[] = {"run --tag a env --json", "run -- env --json",
                                        "restore latest --tag a -- env --json"};
    for (size_t i = 0; i < COUNT_OF(lines); i++) {
        ASSERT_DONE(parse(lines[i]));
        cr_expect_str_eq(arguments.program[0], "env");
        cr_expect_str_eq(arguments.program[1], "--json");
        cr_expect_null(arguments.program[2]);
        cr_expect_null(arguments.options[OPTION_JSON]);
    }
}

Test(arguments, dashes_let_a_tag_look_like_an_option) {
    ASSERT_DONE(parse("show -- --json"));
    cr_expect_str_eq(arguments.operands[0], "--json");
}

Test(arguments, mistakes_are_explained) {
    static const char *const cases[][2] = {
        {"", "no command"},
        {"supsend 1", "did you mean 'suspend'"},
        {"ls", "did you mean 'list'"},
        {"snap 1", "did you mean 'snapshot'"},
        {"list --stroe=x", "did you mean --store"},
        {"list -x", "'-x' is not an option"},
        {"list --force", "list does not take --force"},
        {"list --json=1", "--json takes no value"},
        {"list --store", "--store needs a value"},
        {"diff a", "second ID is missing"},
        {"cat a 1 2 3", "did not expect '3'"},
        {"restore a ./solver", "put -- before"},
        {"restore a --into 0", "--into: '0' is not a process id"},
        {"run --tag a", "COMMAND is missing"},
        {"run --log loud env", "--log: 'loud'"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        cr_expect_eq(parse(cases[i][0]), -OUTCOME_USAGE, "%s", cases[i][0]);
        cr_expect(strstr(failure_text(), cases[i][1]), "%s", failure_text());
    }
}

Test(arguments, json_is_seen_after_a_mistake) {
    cr_expect_eq(parse("frobnicate --loud --json"), -OUTCOME_USAGE);
    cr_expect_str_eq(failure_text(), "'frobnicate' is not a command");
    cr_expect(arguments.options[OPTION_JSON]);
}

Test(arguments, every_example_in_the_help_parses) {
    for (const struct command *command = commands; command->name; command++) {
        cr_expect(command->examples[0].line, "%s", command->name);
        for (size_t i = 0; i < EXAMPLES_MAX && command->examples[i].line; i++) {
            ASSERT_DONE(parse(command->examples[i].line));
            cr_expect_eq(arguments.command, command);
        }
    }
}
