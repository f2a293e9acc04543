#include "tools/snapctl/criu/protobuf.h"

#include <string.h>

#include "tools/snapctl/base/output.h"

enum wire_type {
    TYPE_NUMBER = 0,
    TYPE_BYTES = 2,
};

void wire_append(struct wire *wire, const void *data, size_t size) {
    if (!size)
        return;
    if (array_reserve(&wire->data, &wire->capacity, wire->size + size, 1) < 0)
        must(NULL);
    memcpy(wire->data + wire->size, data, size);
    wire->size += size;
}

static void put_varint(struct wire *wire, uint64_t value) {
    do {
        unsigned char byte = (value & 0x7f) | (value > 0x7f ? 0x80 : 0);
        wire_append(wire, &byte, 1);
    } while (value >>= 7);
}

static void put_bytes(struct wire *wire, unsigned field, const void *data, size_t size) {
    put_varint(wire, field << 3 | TYPE_BYTES);
    put_varint(wire, size);
    wire_append(wire, data, size);
}

void wire_put_number(struct wire *wire, unsigned field, uint64_t value) {
    put_varint(wire, field << 3 | TYPE_NUMBER);
    put_varint(wire, value);
}

void wire_put_text(struct wire *wire, unsigned field, const char *text) {
    put_bytes(wire, field, text, strlen(text));
}

void wire_put_message(struct wire *wire, unsigned field, const struct wire *message) {
    put_bytes(wire, field, message->data, message->size);
}

void wire_free(struct wire *wire) {
    free(wire->data);
}

static bool take_varint(struct span *rest, uint64_t *ret_value) {
    *ret_value = 0;
    for (unsigned shift = 0; shift < 64 && rest->size; shift += 7) {
        unsigned char byte = *rest->data++;
        rest->size--;
        *ret_value |= (uint64_t)(byte & 0x7f) << shift;
        if (!(byte & 0x80))
            return true;
    }
    return false;
}

bool wire_next(struct span *rest, struct field *ret_field) {
    uint64_t key, value;
    if (!take_varint(rest, &key) || !take_varint(rest, &value))
        return false;
    *ret_field = (struct field){.id = (unsigned)(key >> 3), .number = value};
    if ((key & 7) == TYPE_NUMBER)
        return true;
    if ((key & 7) != TYPE_BYTES || value > rest->size)
        return false;
    ret_field->bytes = (struct span){rest->data, value};
    *rest = (struct span){rest->data + value, rest->size - value};
    return true;
}

struct field wire_find(struct span message, unsigned field) {
    for (struct field found; wire_next(&message, &found);)
        if (found.id == field)
            return found;
    return (struct field){0};
}
