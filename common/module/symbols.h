/* Gathers the symbols of each cubin and PTX text that the driver may pick. */
#pragma once

#include "common/module/image.h"

struct gathered {
    struct image_symbols symbols;
    size_t global_capacity, kernel_capacity;
};

int gather_cubin(struct gathered *gathered, const struct image_source *code);
int gather_ptx(struct gathered *gathered, const struct image_source *code);

int gather_global(struct gathered *gathered, const char *name, size_t length, uint64_t size,
                  bool holds_address);
int gather_kernel(struct gathered *gathered, const char *name, size_t length);

/* Notes that the code calls a function of this name, which the driver or its runtime provides. */
void gather_call(struct gathered *gathered, const char *name, size_t length);
