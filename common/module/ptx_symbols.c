/* What PTX declares. The driver has compiled the text already, so this only skims it. */
#include <search.h>

#include "common/base/util.h"
#include "common/module/bounded_read.h"
#include "common/module/ptx_tokens.h"
#include "common/module/symbols.h"

struct parser {
    struct symbols_builder *builder;
    struct token token;
    size_t depth;    /* of braces; 0 outside functions */
    void *functions; /* a tsearch tree of pointers into the text, at their names */
    bool is_debug, calls_indirectly;
};

/* What the names in one declaration have in common. */
struct variable_type {
    uint64_t size;
    bool is_constant, is_managed, is_opaque;
};

static void keep_key(void *key) {
    (void)key;
}

static void parser_free(struct parser *parser) {
    tdestroy(parser->functions, keep_key);
}

static int compare_names(const void *left_text, const void *right_text) {
    struct token left = token_at(left_text), right = token_at(right_text);
    if (left.length != right.length)
        return left.length < right.length ? -1 : 1;
    return memcmp(left.text, right.text, left.length);
}

static int read_function(struct parser *parser, bool is_extern) {
    struct token *token = &parser->token;
    bool is_kernel = token_is(*token, ".entry");
    do {
        token_advance(token);
        token_skip_parentheses(token); /* attributes, or what it returns */
        token_skip_parentheses(token);
    } while (token->text[0] == '.');

    struct token name = *token;
    if (!token_is_name(name))
        return fail_malformed("a PTX function has no name");
    token_advance(token);
    token_skip_parentheses(token); /* parameters, which can say .ptr .global */

    if (!tsearch(name.text, &parser->functions, compare_names))
        return fail_memory();
    if (is_extern)
        symbols_add_call(parser->builder, name.text, name.length);
    return is_kernel && !is_extern ? symbols_add_kernel(parser->builder, name.text, name.length)
                                   : 0;
}

static struct variable_type read_type(struct token *token) {
    struct variable_type type = {.is_constant = token_is(*token, ".const")};
    uint64_t lanes = 1;
    for (; token->length && !token_is_name(*token); token_advance(token)) {
        type.size = MAX(type.size, token_type_size(*token));
        type.is_managed |= token_is(*token, ".managed");
        type.is_opaque |= token_is(*token, ".texref") || token_is(*token, ".surfref") ||
                          token_is(*token, ".samplerref");
        if (token_is(*token, ".v2") || token_is(*token, ".v4") || token_is(*token, ".v8"))
            lanes = (uint64_t)(token->text[2] - '0');
    }
    type.size *= lanes;
    return type;
}

/* Returns 0 where a bound is left to the initialiser, or is not a plain number. */
static uint64_t read_array_size(struct token *token, uint64_t size) {
    while (token_accept(token, "[")) {
        if (__builtin_mul_overflow(size, strtoull(token->text, NULL, 0), &size))
            size = 0;
        for (size_t count = 0; token->length && !token_accept(token, "]"); count++) {
            size = count ? 0 : size;
            token_advance(token);
        }
    }
    return size;
}

/* Reads up to the comma or semicolon that ends it, and returns whether it names a variable. */
static bool read_initialiser(struct parser *parser) {
    struct token *token = &parser->token;
    bool names_variable = false;
    for (long depth = 0; token->length && !token_is(*token, ";"); token_advance(token)) {
        if (depth == 0 && token_is(*token, ","))
            break;
        depth += token_is(*token, "{") - token_is(*token, "}");
        names_variable |= token_is_name(*token) && !token_is(*token, "generic") &&
                          !tfind(token->text, &parser->functions, compare_names);
    }
    return names_variable;
}

static int read_variable(struct parser *parser, const struct variable_type *type, bool is_extern) {
    struct token name = parser->token;
    if (!token_is_name(name))
        return fail_malformed("a PTX variable has no name");
    token_advance(&parser->token);
    if (token_is(parser->token, "<"))
        return fail(OUTCOME_REFUSED, "PTX declares the numbered variables %.*s<>", (int)name.length,
                    name.text);
    uint64_t size = read_array_size(&parser->token, type->size);
    bool holds_address = read_initialiser(parser);

    /* The host cannot name a function's own variable, so a constant one never changes. */
    if (is_extern || type->is_opaque || (parser->depth && type->is_constant))
        return 0;
    if (parser->depth)
        return fail(OUTCOME_REFUSED,
                    "PTX declares the variable %.*s inside a function, where the driver cannot "
                    "look it up",
                    (int)name.length, name.text);
    parser->builder->symbols.has_managed |= type->is_managed;
    return symbols_add_global(parser->builder, name.text, name.length, size, holds_address);
}

static int read_declaration(struct parser *parser, bool is_extern) {
    struct variable_type type = read_type(&parser->token);
    do
        TRY(read_variable(parser, &type, is_extern));
    while (token_accept(&parser->token, ","));
    return token_accept(&parser->token, ";") ? 0 : fail_malformed("a PTX declaration has no end");
}

static void read_target(struct parser *parser) {
    do {
        parser->is_debug |= token_is(parser->token, "debug");
        token_advance(&parser->token);
    } while (token_accept(&parser->token, ","));
}

/* An instruction's suffixes may be written apart from it, as in `ld .global .u32`. */
static void skip_token(struct parser *parser) {
    struct token *token = &parser->token, skipped = *token;
    parser->calls_indirectly |=
        token_is(skipped, ".callprototype") || token_is(skipped, ".calltargets");
    parser->depth += token_is(skipped, "{");
    parser->depth -= parser->depth && token_is(skipped, "}");
    token_advance(token);
    while (parser->depth && token_is_name(skipped) && token->text[0] == '.')
        token_advance(token);
}

static int read_next(struct parser *parser) {
    struct token *token = &parser->token;
    bool is_extern = token_accept(token, ".extern");
    if (token_is(*token, ".entry") || token_is(*token, ".func"))
        return read_function(parser, is_extern);
    if (token_is(*token, ".global") || token_is(*token, ".const"))
        return read_declaration(parser, is_extern);
    if (token_accept(token, ".target"))
        read_target(parser);
    else
        skip_token(parser);
    return 0;
}

int symbols_add_ptx(struct symbols_builder *builder, const struct image_source *code) {
    AUTO_FREE char *text = NULL;
    TRY(bounded_copy(code, 0, code->size, &text));
    CLEANUP(parser_free) struct parser parser = {.builder = builder, .token = token_at(text)};
    if (!token_is(parser.token, ".version"))
        return fail(OUTCOME_REFUSED, "a module image is not a cubin, a fatbin or PTX");
    while (parser.token.length)
        TRY(read_next(&parser));
    if (parser.depth)
        return fail_malformed("a PTX function has no end");

    /* Otherwise the compiler turns function pointers into indexes, which never change. */
    builder->symbols.takes_function_address |= parser.is_debug && parser.calls_indirectly;
    return 0;
}
