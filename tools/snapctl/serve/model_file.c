#include "tools/snapctl/serve/model_file.h"

#include <errno.h>
#include <yaml.h>

#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/procfs.h"

#define FILE_BYTES_MAX (4 * MIB)
#define MERGE_DEPTH_MAX 4
#define NO_BREAK_SPACE "\xc2\xa0"

struct reader {
    yaml_document_t document;
    size_t line; /* of what is being read, from 0 */
};

#define FOR_EACH_PAIR(pair, node)                                                                  \
    for (const yaml_node_pair_t *pair = (node)->data.mapping.pairs.start;                          \
         pair < (node)->data.mapping.pairs.top; pair++)

static const yaml_node_t *go_to(struct reader *reader, int index) {
    const yaml_node_t *node = yaml_document_get_node(&reader->document, index);
    reader->line = node->start_mark.line;
    return node;
}

static int read_text(struct reader *reader, int index, const char **ret_text) {
    const yaml_node_t *node = go_to(reader, index);
    if (node->type != YAML_SCALAR_NODE)
        return fail(OUTCOME_USAGE, "a plain value is expected here; put quotes around one that "
                                   "starts with [ or {, or has ': ' in it");
    *ret_text = (const char *)node->data.scalar.value;
    if (strlen(*ret_text) != node->data.scalar.length)
        return fail(OUTCOME_USAGE, "a value has a NUL in it");
    return 0;
}

/* A command in one piece is the shell's to split. */
static int read_value(struct reader *reader, const char *key, int index, json_t **ret_value) {
    const yaml_node_t *node = go_to(reader, index);
    const char *text;
    if (node->type == YAML_SEQUENCE_NODE) {
        *ret_value = json_array();
        for (const yaml_node_item_t *item = node->data.sequence.items.start;
             item < node->data.sequence.items.top; item++) {
            TRY(read_text(reader, *item, &text));
            json_add(*ret_value, json_string_nocheck(text));
        }
        return 0;
    }
    TRY(read_text(reader, index, &text));
    if (!text[strspn(text, " \t\r\n")])
        return fail(OUTCOME_USAGE, "%s has no value", key);
    if (strcmp(key, "command") == 0)
        *ret_value = json_pack("[sso]", "/bin/sh", "-c", json_string_nocheck(text));
    else if (strcmp(key, "set") == 0)
        *ret_value = json_pack("[o]", json_string_nocheck(text));
    else
        *ret_value = json_string_nocheck(text);
    return 0;
}

/* Gives the node of `models` if ret_models is not NULL, and otherwise refuses that key. */
static int read_settings(struct reader *reader, int index, unsigned depth, json_t *settings,
                         int *ret_models) {
    const yaml_node_t *node = go_to(reader, index);
    if (node->type != YAML_MAPPING_NODE || depth > MERGE_DEPTH_MAX)
        return fail(OUTCOME_USAGE, "lines such as '%s' are expected here",
                    ret_models ? "models:" : "listen: 8080");
    AUTO_JSON json_t *own = json_object();
    AUTO_JSON json_t *seen = json_object();
    FOR_EACH_PAIR(pair, node) {
        const char *key;
        AUTO_JSON json_t *value = NULL;
        TRY(read_text(reader, pair->key, &key));
        if (json_object_get(seen, key))
            return fail(OUTCOME_USAGE, "%s is given twice", key);
        json_put(seen, key, json_true());
        if (ret_models && strcmp(key, "models") == 0) {
            *ret_models = pair->value;
        } else if (strcmp(key, "<<") == 0) {
            TRY(read_settings(reader, pair->value, depth + 1, settings, NULL));
        } else {
            TRY(model_check_key(key));
            TRY(read_value(reader, key, pair->value, &value));
            TRY(model_check_setting("", key, value));
            json_put(own, key, TAKE(value));
        }
    }
    return json_object_update(settings, own) < 0 ? fail_memory() : 0;
}

static int read_model(struct reader *reader, const yaml_node_pair_t *pair, json_t *defaults,
                      struct model_list *list) {
    const char *name;
    AUTO_JSON json_t *settings = must(json_copy(defaults));
    TRY(read_settings(reader, pair->value, 0, settings, NULL));
    TRY(read_text(reader, pair->key, &name));
    if (!json_object_get(settings, "listen"))
        return fail(OUTCOME_USAGE, "'%s' needs listen, with a port or unix:PATH", name);
    return model_list_add(list, "", name, settings);
}

static int read_document(struct reader *reader, json_t *defaults, struct model_list *list) {
    AUTO_JSON json_t *settings = must(json_copy(defaults));
    int index = 0;
    if (yaml_document_get_root_node(&reader->document))
        TRY(read_settings(reader, 1, 0, settings, &index));
    const yaml_node_t *models = index ? go_to(reader, index) : NULL;
    if (models && models->type == YAML_MAPPING_NODE)
        FOR_EACH_PAIR(pair, models) TRY(read_model(reader, pair, settings, list));
    return list->count ? 0
                       : fail(OUTCOME_USAGE, "there is no model; under 'models:', give each one's "
                                             "name, and under that its settings");
}

static int load(yaml_parser_t *parser, const char *text, struct reader *reader) {
    if (yaml_parser_load(parser, &reader->document))
        return 0;
    reader->line = parser->problem_mark.line;
    for (size_t i = 0; parser->error == YAML_READER_ERROR && i < parser->problem_offset; i++)
        reader->line += text[i] == '\n';
    if (parser->error == YAML_READER_ERROR)
        return fail(OUTCOME_USAGE, "%s; save the file as UTF-8", parser->problem);
    if (!parser->context)
        return fail(OUTCOME_USAGE, "%s", parser->problem ?: "out of host memory");
    bool is_tab = *parser->buffer.pointer == '\t';
    return fail(OUTCOME_USAGE, "%s, %s from line %zu%s", parser->problem, parser->context,
                parser->context_mark.line + 1, is_tab ? "; indent with spaces, and not tabs" : "");
}

static int parse(yaml_parser_t *parser, const char *text, json_t *defaults, struct reader *reader,
                 struct model_list *list) {
    TRY(load(parser, text, reader));
    int result = read_document(reader, defaults, list);
    yaml_document_delete(&reader->document);
    TRY(result);
    TRY(load(parser, text, reader));
    bool has_more = yaml_document_get_root_node(&reader->document) &&
                    go_to(reader, 1)->type != YAML_SCALAR_NODE;
    yaml_document_delete(&reader->document);
    return has_more ? fail(OUTCOME_USAGE, "a second document starts here; remove the ---") : 0;
}

int model_file_read(const char *path, json_t *defaults, struct model_list *list) {
    AUTO_FCLOSE FILE *file = fopen(path, "re");
    AUTO_FREE char *text = must(malloc(FILE_BYTES_MAX));
    size_t size = file ? fread(text, 1, FILE_BYTES_MAX, file) : 0;
    if (!file || ferror(file))
        return fail(OUTCOME_USAGE, "cannot read %s: %s", path, strerror(errno));
    if (size == FILE_BYTES_MAX)
        return fail(OUTCOME_USAGE, "%s is too large for a list of models", path);
    yaml_parser_t parser;
    struct reader reader = {0};
    if (!yaml_parser_initialize(&parser))
        return fail_memory();
    yaml_parser_set_input_string(&parser, (const unsigned char *)text, size);
    int result = parse(&parser, text, defaults, &reader, list);
    yaml_parser_delete(&parser);
    if (result == 0)
        return 0;
    bool is_pasted = memmem(text, size, NO_BREAK_SPACE, strlen(NO_BREAK_SPACE));
    return fail(-result, "%s, line %zu: %s%s", path, reader.line + 1, failure_text(),
                is_pasted ? "; the file has no-break spaces, which do not count as spaces" : "");
}
