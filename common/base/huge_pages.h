/* Large arrays on huge pages. In a virtual machine, faulting in small ones takes several times as
 * long as filling them. */
#pragma once

#include <stddef.h>

#define HUGE_PAGE ((size_t)2 << 20)

/* `size` is a multiple of HUGE_PAGE. NULL, with errno set, if there is no memory. */
void *huge_map(size_t size);

/* As calloc() and free(). A small array comes from the heap. */
void *huge_calloc(size_t count, size_t item_size);
void huge_free(void *array);
