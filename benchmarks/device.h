/* The first GPU, with the kernels of kernels.cu loaded. */
#pragma once

#include "benchmarks/check.h"
#include "benchmarks/kernels.h"

void device_open(void);
unsigned device_processors(void);

/* Queues the kernel of that name on the default stream. */
void device_launch(const char *name, unsigned grid, unsigned threads, void **parameters);

/* Allocations whose bytes neither repeat nor compress. `size` is a multiple of 8. */
struct blocks blocks_create(uint64_t count, uint64_t size);
void blocks_fill_with_weights(struct blocks blocks);
uint64_t blocks_digest(struct blocks blocks);

/* Ends the process unless the text is a number above zero. */
uint64_t positive_number(const char *text);
