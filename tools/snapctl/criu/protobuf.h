/* The little of Protocol Buffers that CRIU's requests and images take. */
#pragma once

#include "common/base/util.h"

#define AUTO_WIRE CLEANUP(wire_free)

/* A message being built. Start from {0}. */
struct wire {
    char *data;
    size_t size, capacity;
};

/* A message being read, which someone else owns. */
struct span {
    const char *data;
    size_t size;
};

void wire_append(struct wire *wire, const void *data, size_t size);
void wire_put_number(struct wire *wire, unsigned field, uint64_t value);
void wire_put_text(struct wire *wire, unsigned field, const char *text);
void wire_put_message(struct wire *wire, unsigned field, const struct wire *message);
void wire_free(struct wire *wire);

struct field {
    unsigned id;
    uint64_t number;
    struct span bytes;
};

/* Takes a field off the front. False at the end, and at anything malformed. */
bool wire_next(struct span *rest, struct field *ret_field);

/* All zeros if the message lacks it. */
struct field wire_find(struct span message, unsigned field);
