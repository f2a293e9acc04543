/* Gathers the symbols of each cubin and PTX text that the driver may pick. */
#pragma once

#include "common/module/image.h"

struct symbols_builder {
    struct image_symbols symbols;
    size_t global_capacity, kernel_capacity;
};

int symbols_add_cubin(struct symbols_builder *builder, const struct image_source *code);
int symbols_add_ptx(struct symbols_builder *builder, const struct image_source *code);

int symbols_add_global(struct symbols_builder *builder, const char *name, size_t length,
                       uint64_t size, bool holds_address);
int symbols_add_kernel(struct symbols_builder *builder, const char *name, size_t length);

/* Notes that the code calls a function of this name, which the driver or its runtime provides. */
void symbols_add_call(struct symbols_builder *builder, const char *name, size_t length);
