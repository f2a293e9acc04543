/* Large arrays on huge pages. In a virtual machine, faulting in small ones takes several times as
 * long as filling them. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define HUGE_PAGE ((size_t)2 << 20)

/* `size` is a multiple of HUGE_PAGE. NULL, with errno set, if there is no memory. */
void *huge_map(size_t size);

/* The same for reading a file. A forked child does not get it. */
void *huge_map_file(int fd, uint64_t offset, size_t size);

/* Whether a part of such a mapping that has not been read yet comes in with one fault. */
bool huge_page_backs(const void *address);

/* Moves whole huge pages of a file in tmpfs, each with a byte written, onto huge pages, however
 * that is mounted. Returns false if the kernel has none, or is older than 6.1. */
bool huge_collapse(int fd, uint64_t offset, size_t size);

/* As calloc() and free(). A small array comes from the heap. */
void *huge_calloc(size_t count, size_t item_size);
void huge_free(void *array);
