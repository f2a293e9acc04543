#include "shim/objects/code/jit_options.h"

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#define LAST_KNOWN_OPTION 35 /* CU_JIT_BINARY_LOADER_THREAD_COUNT, which an older cuda.h lacks */

enum option_kind {
    ONLY_REPORTS,
    IS_NUMBER,
    IS_POINTER,
};

static enum option_kind kind_of(CUjit_option key) {
    switch (key) {
    case CU_JIT_WALL_TIME:
    case CU_JIT_INFO_LOG_BUFFER:
    case CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES:
    case CU_JIT_ERROR_LOG_BUFFER:
    case CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES:
    case CU_JIT_LOG_VERBOSE:
        return ONLY_REPORTS;
    case CU_JIT_GLOBAL_SYMBOL_NAMES:
    case CU_JIT_GLOBAL_SYMBOL_ADDRESSES:
    case CU_JIT_REFERENCED_KERNEL_NAMES:
    case CU_JIT_REFERENCED_VARIABLE_NAMES:
        return IS_POINTER;
    default:
        return (unsigned)key <= LAST_KNOWN_OPTION ? IS_NUMBER : IS_POINTER;
    }
}

void jit_options_write(unsigned count, const CUjit_option *keys, void *const *values,
                       struct jit_text *ret_text) {
    ret_text->text[0] = 0;
    ret_text->problem = NULL;
    size_t used = 0;
    for (unsigned i = 0; keys && i < count && !ret_text->problem; i++) {
        if (kind_of(keys[i]) == IS_POINTER || i == JIT_OPTIONS_MAX)
            ret_text->problem = "a module loaded with JIT options that name symbols";
        else if (kind_of(keys[i]) == IS_NUMBER)
            used += (size_t)snprintf(ret_text->text + used, sizeof ret_text->text - used, "%s%u=%u",
                                     used ? " " : "", (unsigned)keys[i],
                                     values ? (unsigned)(uintptr_t)values[i] : 0);
    }
}

void jit_options_read(const char *text, struct jit_options *ret_options) {
    ret_options->count = 0;
    while (text && ret_options->count < JIT_OPTIONS_MAX) {
        char *rest = NULL;
        CUjit_option key = (CUjit_option)strtoul(text, &rest, 10);
        if (*rest != '=' || kind_of(key) != IS_NUMBER)
            return;
        ret_options->keys[ret_options->count] = key;
        ret_options->values[ret_options->count++] = (void *)strtoul(rest + 1, &rest, 10);
        text = rest;
    }
}
