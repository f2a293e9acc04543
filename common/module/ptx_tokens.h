/* Splits PTX into words, strings and single marks, leaving out comments. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* An instruction with its suffixes, such as ld.global.u32, is one word. Directives written
 * together, such as .global.u32, are one each. At the text's end the length is 0. */
struct token {
    const char *text;
    size_t length;
};

/* The first token at or after `text`, which ends with a NUL. */
struct token token_at(const char *text);

static inline void token_advance(struct token *token) {
    *token = token_at(token->text + token->length);
}

bool token_is(struct token token, const char *text);
bool token_is_name(struct token token);

/* Advances if the token is `text`, and says whether it was. */
bool token_accept(struct token *token, const char *text);

/* Advances from "(" to just past its match. Does nothing on any other token. */
void token_skip_parentheses(struct token *token);

/* The size of a type such as .u32 or .f16x2, or 0 for any other token. */
uint64_t token_type_size(struct token token);
