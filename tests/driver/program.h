/* What the driver keeps of an image: its kernels, and its globals' initial values. */
#pragma once

#include "common/module/image.h"
#include "tests/driver/twins.h"

struct parameter {
    uint32_t offset, size;
};

struct kernel_code {
    const char *name;
    twin_function *twin; /* NULL if it cannot run */
    struct parameter *parameters;
    size_t parameter_count;
};

struct initial_value {
    char *bytes; /* the rest of the global is zeros */
    uint64_t size;
};

/* The address of global `target`, plus `addend`, belongs in `global` at `offset`. */
struct fixup {
    size_t global, target;
    uint64_t offset, addend;
    struct fixup *next;
};

struct program {
    struct image_symbols symbols;
    bool has_code;
    struct kernel_code *kernels;  /* in the order of symbols.kernels */
    struct initial_value *values; /* in the order of symbols.globals */
    struct fixup *fixups;
};

CUresult program_from_image(const void *image, struct program **ret_program);
CUresult program_from_file(const char *path, struct program **ret_program);
void program_free(struct program *program);

/* Both return an index, or -1. */
long program_find_kernel(const struct program *program, const char *name);
long program_find_global(const struct program *program, const char *name);

/* For the readers of each format, which return as common/image does. */
int program_read_cubin(struct program *program, const struct image_source *code);
int program_read_ptx(struct program *program, const struct image_source *code);
void program_add_fixup(struct program *program, struct fixup fixup);
void kernel_set_parameter(struct kernel_code *kernel, size_t index, struct parameter parameter);
