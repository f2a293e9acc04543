#include "tools/snapctl/process/shell_words.h"

#include <ctype.h>
#include <limits.h>

#include "tools/snapctl/base/output.h"

#define COMMAND_ENDS "\n;&|()"
#define SPACES " \t\r<>"

struct word {
    char text[16 * PATH_MAX]; /* a longer one is cut short */
    size_t length;
};

static void append(struct word *word, const char *text, size_t length) {
    length = MIN(length, sizeof word->text - word->length);
    memcpy(word->text + word->length, text, length);
    word->length += length;
}

/* Returns the end of $NAME, ${NAME}, ${NAME:-DEFAULT} or $(COMMAND). */
static const char *expand(const char *at, const json_t *assigned, const char *script_folder,
                          struct word *word) {
    const char *name = at + 1 + (at[1] == '{'), *end = name;
    if (*name == '(') {
        for (int depth = 1; *++end && depth;)
            depth += (*end == '(') - (*end == ')');
        if (memmem(name, (size_t)(end - name), "dirname", strlen("dirname")))
            append(word, script_folder, strlen(script_folder));
        return end;
    }
    while (isalnum((unsigned char)*end) || *end == '_')
        end++;
    AUTO_FREE char *key = must(strndup(name, (size_t)(end - name)));
    const char *value = json_string_value(json_object_get(assigned, key)) ?: getenv(key);
    if (value)
        append(word, value, strlen(value));
    if (at[1] != '{')
        return end;
    size_t length = strcspn(end, "}");
    if (!value && text_starts_with(end, ":-"))
        append(word, end + 2, length - 2);
    return end + length + (end[length] == '}');
}

static const char *read_word(const char *at, const json_t *assigned, const char *script_folder,
                             struct word *word) {
    for (char quote = 0; *at && (quote || !strchr(SPACES COMMAND_ENDS, *at));) {
        if (*at == '$' && quote != '\'') {
            at = expand(at, assigned, script_folder, word);
        } else if (*at == '\\' && at[1] && quote != '\'') {
            append(word, at + 1, at[1] != '\n');
            at += 2;
        } else if (quote ? *at == quote : *at == '"' || *at == '\'') {
            quote = (char)(quote ^ *at++);
        } else {
            append(word, at++, 1);
        }
    }
    return at;
}

json_t *shell_next_command(const char **text, const json_t *assigned, const char *script_folder) {
    json_t *words = json_array();
    AUTO_FREE struct word *word = must(malloc(sizeof *word));
    const char *at = *text;
    while (*at && !strchr(COMMAND_ENDS, *at)) {
        size_t gap = strspn(at, SPACES);
        bool is_output = memchr(at, '>', gap);
        word->length = 0;
        at += gap;
        at = *at == '#' ? strchrnul(at, '\n') : read_word(at, assigned, script_folder, word);
        if (word->length && !is_output)
            json_add(words, json_stringn_nocheck(word->text, word->length));
    }
    *text = at + (*at != '\0');
    return words;
}
