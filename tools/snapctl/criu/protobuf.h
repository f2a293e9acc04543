/* The little of Protocol Buffers that CRIU's requests and images take. */
#pragma once

#include "common/base/util.h"

#define AUTO_PROTOBUF CLEANUP(protobuf_free)
#define IMAGE_HEADER_BYTES 8 /* two magic numbers; then each entry follows its size */

/* A message being built. Start from {0}. */
struct protobuf {
    char *data;
    size_t size, capacity;
};

/* A message being read, which someone else owns. */
struct span {
    const char *data;
    size_t size;
};

void protobuf_append(struct protobuf *protobuf, const void *data, size_t size);
void protobuf_put_number(struct protobuf *protobuf, unsigned field, uint64_t value);
void protobuf_put_text(struct protobuf *protobuf, unsigned field, const char *text);
void protobuf_put_message(struct protobuf *protobuf, unsigned field,
                          const struct protobuf *message);
void protobuf_free(struct protobuf *protobuf);

struct field {
    uint64_t id, number;
    const char *number_at; /* its first byte in the message; NULL if the field is not a number */
    struct span bytes;
};

/* Takes a field off the front. False at the end, and at anything malformed. */
bool protobuf_next(struct span *rest, struct field *ret_field);

/* The same for an entry of an image file, which is a message after its 32-bit size. */
bool protobuf_next_entry(struct span *rest, struct span *ret_entry);

/* All zeros if the message lacks it. */
struct field protobuf_find(struct span message, unsigned field);
