/* Prints snapctl's tables of commands and options as JSON, for the scripts beside it. */
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/cli/command_table.h"

static json_t *texts_json(const char *const *texts, size_t most) {
    json_t *list = json_array();
    for (size_t i = 0; i < most && texts[i]; i++)
        json_add(list, json_string(texts[i]));
    return list;
}

static json_t *options_json(const struct command *command) {
    json_t *list = json_array();
    for (enum option_id option = 0; option < OPTION_COUNT; option++) {
        const struct option_spec *spec = &option_specs[option];
        if (command_takes(command, option))
            json_add(list, json_pack("{ss ss? ss ss?}", "name", spec->name, "value", spec->value,
                                     "help", spec->help, "variable", spec->variable));
    }
    return list;
}

static json_t *command_json(const struct command *command) {
    static const char *const places[] = {
        [PROGRAM_NONE] = "none",
        [PROGRAM_AT_ONCE] = "at-once",
        [PROGRAM_AFTER_DASHES] = "after-dashes",
    };
    json_t *examples = json_array();
    for (size_t i = 0; i < EXAMPLES_MAX && command->examples[i].line; i++)
        json_add(examples,
                 json_pack("[ss]", command->examples[i].line, command->examples[i].meaning));
    return json_pack(
        "{ss ss ss ss so so so so}", "name", command->name, "summary", command->summary,
        "description", command->description, "program", places[command->program], "operands",
        texts_json(command->operands, OPERANDS_MAX), "forms", texts_json(command->forms, FORMS_MAX),
        "options", options_json(command), "examples", examples);
}

int main(void) {
    json_t *list = json_array();
    for (const struct command *command = commands; command->name; command++)
        json_add(list, command_json(command));
    print_json(must(json_pack("{ss so so so}", "version", GPUSNAP_VERSION, "options",
                              options_json(NULL), "commands", list, "exit_codes",
                              texts_json(exit_meanings, EXIT_CODE_COUNT))));
    return output_flush() < 0;
}
