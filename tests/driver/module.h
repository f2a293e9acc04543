/* Modules and functions belong to a context. Libraries and kernels do not: a library makes a module
 * in each context that uses it. */
#pragma once

#include "tests/driver/program.h"
#include "tests/driver/region.h"

struct attributes {
    int values[CU_FUNC_ATTRIBUTE_MAX];
    bool is_set[CU_FUNC_ATTRIBUTE_MAX];
};

struct module {
    struct object object;
    struct program *program;
    struct library *library; /* which owns the program, or NULL */
    struct function **functions;
    struct region **globals;
    struct module *next; /* among its library's */
};

struct function {
    struct object object;
    struct module *module;
    size_t index; /* among the program's kernels */
    bool is_loaded;
    struct attributes attributes;
};

struct library {
    struct object object;
    struct program *program;
    struct kernel **kernels;
    struct module *modules;
};

struct kernel {
    struct object object;
    struct library *library;
    size_t index;
    struct attributes attributes[DEVICES_MAX];
};

/* Takes the program, even on failure, unless it is a library's. */
CUresult module_new(struct context *context, struct program *program, struct library *library,
                    struct module **ret_module);

CUresult module_get_function(CUfunction *ret_handle, CUmodule handle, const char *name);
CUresult module_get_global(const struct module *module, const char *name, CUdeviceptr *ret_address,
                           size_t *ret_size);

/* Loads and finds the function that a CUfunction names, or that a CUkernel has in the context. */
CUresult function_find(const void *handle, struct context *context, struct function **ret_function);

int function_attribute(const struct function *function, CUfunction_attribute attribute);

static inline const struct kernel_code *function_code(const struct function *function) {
    return &function->module->program->kernels[function->index];
}
