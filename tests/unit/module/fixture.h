/* These tests run in the build's tests folder. */
#pragma once

#include <criterion/criterion.h>
#include <string.h>

#include "common/base/util.h"
#include "common/module/bounded_read.h"

#define KERNELS(name) "programs/images/" name
#define SAMPLE(name) "unit/module/" name

#define AUTO_SYMBOLS CLEANUP(image_symbols_free) struct image_symbols

/* A copy that ends where an unreadable page begins, so that reading past it crashes. */
struct fenced {
    char *bytes;
    size_t size;
};

#define AUTO_FENCED CLEANUP(fenced_free) struct fenced

struct fenced fenced_copy(const void *bytes, size_t size);
struct fenced fenced_file(const char *path);
void fenced_free(struct fenced *fenced);

/* These assert success. */
struct image_symbols symbols_in(const void *bytes, size_t size, unsigned capability);
struct image_symbols symbols_in_file(const char *path, unsigned capability);

void assert_refused(const void *bytes, size_t size, const char *words);

/* Asserts the list of globals, each as " name:size", with "&" after those that hold an address. */
void assert_globals(const struct image_symbols *symbols, const char *expected);
