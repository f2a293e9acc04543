#include "common/module/ptx_tokens.h"

#include <stdlib.h>
#include <string.h>

/* These two stand in for <ctype.h>, whose answers depend on the program's locale. */
static bool is_digit(char c) {
    return c >= '0' && c <= '9';
}

static bool starts_name(char c) {
    return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_' || c == '$' || c == '%';
}

static const char *skip_blanks(const char *text) {
    for (;;) {
        text += strspn(text, " \t\r\n\f\v");
        if (text[0] == '#' || (text[0] == '/' && text[1] == '/')) {
            text = strchrnul(text, '\n');
        } else if (text[0] == '/' && text[1] == '*') {
            for (text += 2; *text && !(text[0] == '*' && text[1] == '/'); text++)
                continue;
            text += *text ? 2 : 0;
        } else {
            return text;
        }
    }
}

static const char *skip_string(const char *text) {
    for (text++; *text && *text != '"' && *text != '\n'; text++)
        if (text[0] == '\\' && text[1] == '\\')
            text++;
    return *text ? text + 1 : text;
}

static const char *skip_word(const char *text) {
    bool is_directive = *text == '.';
    for (text++;; text++) {
        if (text[0] == ':' && text[1] == ':')
            text++;
        else if (!starts_name(*text) && !is_digit(*text) && (is_directive || *text != '.'))
            return text;
    }
}

struct token token_at(const char *text) {
    text = skip_blanks(text);
    const char *end = *text ? text + 1 : text;
    if (*text == '"')
        end = skip_string(text);
    else if (*text == '.' || starts_name(*text) || is_digit(*text))
        end = skip_word(text);
    return (struct token){text, (size_t)(end - text)};
}

bool token_is(struct token token, const char *text) {
    return token.length && token.text[0] == text[0] &&
           strncmp(token.text, text, token.length) == 0 && text[token.length] == '\0';
}

bool token_is_name(struct token token) {
    return starts_name(token.text[0]);
}

bool token_accept(struct token *token, const char *text) {
    bool matches = token_is(*token, text);
    if (matches)
        token_advance(token);
    return matches;
}

void token_skip_parentheses(struct token *token) {
    for (size_t depth = token_accept(token, "("); depth && token->length; token_advance(token))
        depth = depth + token_is(*token, "(") - token_is(*token, ")");
}

uint64_t token_type_size(struct token token) {
    if (token.length < 3 || token.text[0] != '.' || !strchr("bsuf", token.text[1]) ||
        !is_digit(token.text[2]))
        return 0;
    char *rest;
    uint64_t bits = strtoull(token.text + 2, &rest, 10);
    return bits / 8 * (rest[0] == 'x' && rest[1] == '2' ? 2 : 1);
}
