/* The images of the program's modules and libraries, each kept once. */
#pragma once

#include "common/module/image.h"
#include "common/store/reader.h"
#include "common/store/writer.h"

struct image;

/* These return a new reference, or NULL with failure_text() set. */
struct image *image_from_memory(const void *loaded);
struct image *image_from_file(const char *path);
struct image *image_from_bytes(const void *bytes, size_t size);

struct image *image_retain(struct image *image);
void image_release(struct image *image);

/* NULL if it is in a file. A NUL follows them. */
const void *image_bytes(const struct image *image);

/* Parsed on first use, and valid while the image is. */
int image_symbols(struct image *image, unsigned capability,
                  const struct image_symbols **ret_symbols);

int image_store(struct image *image, struct store_writer *writer, struct blob *ret_blob);

/* Whether the blob has the same bytes; false if either cannot be read. */
bool image_is(struct image *image, struct snapshot *snapshot, const struct blob *blob);

/* Whether image_symbols() will be quick. */
bool image_is_parsed(const struct image *image);
