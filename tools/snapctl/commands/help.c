/* `snapctl help`: prints the commands and their options. */

#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/table.h"
#include "tools/snapctl/cli/parse_arguments.h"

static void print_options(const struct command *command, FILE *file) {
    struct table table = {.layout = "<<", .indent = 2};
    for (enum option_id option = 0; option < OPTION_COUNT; option++) {
        const struct option_spec *spec = &option_specs[option];
        if (!command_takes(command, option) || (command && option == OPTION_VERSION))
            continue;
        AUTO_FREE char *label = text_format("--%s %s", spec->name, spec->value ? spec->value : "");
        table_row(&table, label, spec->help);
    }
    (void)fputs("\nOptions:\n", file);
    table_print(&table, file);
}

static void print_overview(FILE *file) {
    (void)fputs("Usage: snapctl COMMAND [OPTIONS] [OPERANDS]\n\n"
                "Snapshots, suspends and resumes the GPU state of CUDA programs.\n\nCommands:\n",
                file);
    struct table table = {.layout = "<<", .indent = 2};
    for (const struct command *command = commands; command->name; command++)
        table_row(&table, command->name, command->summary);
    table_print(&table, file);
    print_options(NULL, file);
    (void)fputs("\nExample:\n"
                "  snapctl run python serve.py &\n"
                "  snapctl snapshot $!   # it keeps serving\n"
                "  snapctl suspend $!    # the GPU is free\n"
                "  snapctl resume $!     # it carries on\n\nExit codes:\n",
                file);
    for (int code = 0; code < EXIT_CODE_COUNT; code++)
        (void)fprintf(file, "  %d  %s\n", code, exit_meanings[code]);
    (void)fputs("\n`snapctl help COMMAND` explains a command, and `man snapctl` says more.\n",
                file);
}

static void print_command(const struct command *command, FILE *file) {
    for (size_t i = 0; i < FORMS_MAX && (i == 0 || command->forms[i]); i++)
        (void)fprintf(file, "%s snapctl %s [OPTIONS]%s%s\n", i ? "      " : "Usage:", command->name,
                      command->forms[i] ? " " : "", command->forms[i] ? command->forms[i] : "");
    (void)fprintf(file, "\n%s.\n\n%s\n", command->summary, command->description);
    if (command->operands[0] && strcmp(command->operands[0], "ID") == 0)
        (void)fputs(
            "\nID is a snapshot's id, a unique prefix of one, a tag or name, or `latest`.\n", file);
    print_options(command, file);

    (void)fputs("\nExamples:\n", file);
    for (size_t i = 0; i < EXAMPLES_MAX && command->examples[i].line; i++)
        (void)fprintf(file, "  # %s\n  snapctl %s\n", command->examples[i].meaning,
                      command->examples[i].line);
}

void help_print(const struct command *command) {
    AUTO_FREE char *text = NULL;
    size_t size;
    FILE *file = must(open_memstream(&text, &size));
    if (command)
        print_command(command, file);
    else
        print_overview(file);
    must(fclose(file) == 0 ? text : NULL);

    if (output_is_json())
        print_json(json_pack("{ss}", "help", text));
    else
        (void)fputs(text, stdout);
}

int command_help(const struct arguments *arguments) {
    const struct command *command = NULL;
    if (arguments->operands[0])
        TRY(command_find(arguments->operands[0], &command));
    help_print(command);
    return 0;
}
