/* Initial values and parameter layouts, from PTX. Initialisers may hold numbers and addresses of
 * globals, but no expressions. */
#include "common/module/bounded_read.h"
#include "common/module/ptx_tokens.h"
#include "tests/driver/program.h"

static long find(long (*finder)(const struct program *, const char *),
                 const struct program *program, struct token name) {
    AUTO_FREE char *text = strndup(name.text, name.length);
    return text ? finder(program, text) : -1;
}

static bool is_at(const struct token *token, const char *marks) {
    return token->length == 0 || strchr(marks, token->text[0]);
}

/* Reads from the start of a declaration up to its name. */
static uint64_t read_type(struct token *token, uint64_t *ret_alignment) {
    uint64_t size = 0, alignment = 0;
    for (; token->length && !token_is_name(*token); token_advance(token)) {
        if (!size && token_accept(token, ".align"))
            alignment = strtoull(token->text, NULL, 0);
        size = MAX(size, token_type_size(*token));
    }
    *ret_alignment = MAX(MAX(alignment, size), 1);
    return size;
}

static void read_parameters(struct token *token, struct kernel_code *kernel) {
    uint64_t offset = 0;
    while (token_accept(token, "(") || token_accept(token, ",")) {
        if (token_is(*token, ")"))
            break;
        uint64_t alignment, size = read_type(token, &alignment);
        for (; !is_at(token, ",)"); token_advance(token))
            if (token_accept(token, "["))
                size *= strtoull(token->text, NULL, 0);
        offset = round_up(offset, alignment);
        kernel_set_parameter(kernel, kernel->parameter_count,
                             (struct parameter){(uint32_t)offset, (uint32_t)size});
        offset += size;
    }
}

static void read_kernel(struct token *token, struct program *program) {
    long index = find(program_find_kernel, program, *token);
    if (index < 0)
        return;
    struct kernel_code *kernel = &program->kernels[index];
    token_advance(token);
    kernel->parameter_count = 0;
    read_parameters(token, kernel);
    while (!is_at(token, "{;"))
        token_advance(token);
    if (!token_accept(token, "{"))
        return;
    while (token_accept(token, "ret") || token_accept(token, "exit") || token_accept(token, ";"))
        continue;
    if (token_is(*token, "}"))
        kernel->twin = twin_named("nop");
}

static uint64_t read_number(struct token *token, uint64_t size, bool is_float) {
    bool is_negative = token_accept(token, "-");
    const char *text = token->text;
    token_advance(token);
    if (text[0] == '0' && text[1] && strchr("fFdD", text[1]))
        return strtoull(text + 2, NULL, 16);
    if (!is_float)
        return is_negative ? -strtoull(text, NULL, 0) : strtoull(text, NULL, 0);

    union {
        uint64_t bits;
        double wide;
        float narrow;
    } value = {.wide = is_negative ? -strtod(text, NULL) : strtod(text, NULL)};
    if (size == sizeof(float))
        value.narrow = (float)value.wide;
    return value.bits;
}

static void read_address(struct token *token, struct program *program, struct fixup fixup) {
    if (token_accept(token, "generic"))
        token_accept(token, "(");
    long target = find(program_find_global, program, *token);
    token_advance(token);
    token_accept(token, ")");
    if (token_accept(token, "+"))
        fixup.addend = read_number(token, sizeof fixup.addend, false);
    fixup.target = (size_t)target;
    if (target >= 0)
        program_add_fixup(program, fixup);
}

static int read_initialiser(struct token *token, struct program *program, size_t global,
                            uint64_t size, bool is_float) {
    struct initial_value *value = &program->values[global];
    size_t capacity = 0, depth = 0;
    do {
        while (token_accept(token, "{"))
            depth++;
        uint64_t bits = 0;
        if (token_is_name(*token))
            read_address(token, program, (struct fixup){.global = global, .offset = value->size});
        else
            bits = read_number(token, size, is_float);
        TRY(array_reserve(&value->bytes, &capacity, value->size + sizeof bits, 1));
        memcpy(value->bytes + value->size, &bits, sizeof bits);
        value->size += MIN(size, sizeof bits);
        while (depth && token_accept(token, "}"))
            depth--;
    } while (depth && token_accept(token, ","));
    return 0;
}

static int read_declaration(struct token *token, struct program *program) {
    struct token first = *token;
    uint64_t alignment, size = read_type(token, &alignment);
    bool is_float = memmem(first.text, (size_t)(token->text - first.text), ".f", 2);
    do {
        long global = find(program_find_global, program, *token);
        while (!is_at(token, "=,;"))
            token_advance(token);
        if (global >= 0 && token_accept(token, "="))
            TRY(read_initialiser(token, program, (size_t)global, size, is_float));
    } while (token_accept(token, ","));
    return 0;
}

int program_read_ptx(struct program *program, const struct image_source *code) {
    AUTO_FREE char *text = NULL;
    TRY(bounded_copy(code, 0, code->size, &text));
    for (struct token token = token_at(text); token.length;) {
        if (token_accept(&token, ".entry"))
            read_kernel(&token, program);
        else if (token_is(token, ".global") || token_is(token, ".const"))
            TRY(read_declaration(&token, program));
        else
            token_advance(&token);
    }
    program->has_code = true;
    return 0;
}
