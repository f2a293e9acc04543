/* The options of a load that shape the code, as the text that the log keeps: "7=3 0=32". */
#pragma once

#include "common/gpu/driver.h"

#define JIT_OPTIONS_MAX 64

struct jit_text {
    char text[JIT_OPTIONS_MAX * 16];
    const char *problem; /* NULL if the text says all that matters */
};

struct jit_options {
    unsigned count;
    CUjit_option keys[JIT_OPTIONS_MAX];
    void *values[JIT_OPTIONS_MAX];
};

/* Call it before the load, which overwrites some values. */
void jit_options_write(unsigned count, const CUjit_option *keys, void *const *values,
                       struct jit_text *ret_text);

/* `text` may be NULL. */
void jit_options_read(const char *text, struct jit_options *ret_options);
