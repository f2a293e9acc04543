#include "tools/snapctl/criu/protobuf.h"

#include "tools/snapctl/base/output.h"

enum protobuf_type {
    TYPE_NUMBER = 0,
    TYPE_BYTES = 2,
};

void protobuf_append(struct protobuf *protobuf, const void *data, size_t size) {
    if (!size)
        return;
    if (array_reserve(&protobuf->data, &protobuf->capacity, protobuf->size + size, 1) < 0)
        must(NULL);
    memcpy(protobuf->data + protobuf->size, data, size);
    protobuf->size += size;
}

static void put_varint(struct protobuf *protobuf, uint64_t value) {
    do {
        unsigned char byte = (value & 0x7f) | (value > 0x7f ? 0x80 : 0);
        protobuf_append(protobuf, &byte, 1);
    } while (value >>= 7);
}

static void put_bytes(struct protobuf *protobuf, unsigned field, const void *data, size_t size) {
    put_varint(protobuf, field << 3 | TYPE_BYTES);
    put_varint(protobuf, size);
    protobuf_append(protobuf, data, size);
}

void protobuf_put_number(struct protobuf *protobuf, unsigned field, uint64_t value) {
    put_varint(protobuf, field << 3 | TYPE_NUMBER);
    put_varint(protobuf, value);
}

void protobuf_put_text(struct protobuf *protobuf, unsigned field, const char *text) {
    put_bytes(protobuf, field, text, strlen(text));
}

void protobuf_put_message(struct protobuf *protobuf, unsigned field,
                          const struct protobuf *message) {
    put_bytes(protobuf, field, message->data, message->size);
}

void protobuf_free(struct protobuf *protobuf) {
    free(protobuf->data);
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

bool protobuf_next(struct span *rest, struct field *ret_field) {
    uint64_t key, value;
    if (!take_varint(rest, &key))
        return false;
    const char *number_at = (key & 7) == TYPE_NUMBER ? rest->data : NULL;
    if (!take_varint(rest, &value))
        return false;
    *ret_field = (struct field){.id = key >> 3, .number = value, .number_at = number_at};
    if (number_at)
        return true;
    if ((key & 7) != TYPE_BYTES || value > rest->size)
        return false;
    ret_field->bytes = (struct span){rest->data, value};
    *rest = (struct span){rest->data + value, rest->size - value};
    return true;
}

bool protobuf_next_entry(struct span *rest, struct span *ret_entry) {
    uint32_t size;
    if (rest->size < sizeof size)
        return false;
    memcpy(&size, rest->data, sizeof size);
    if (size > rest->size - sizeof size)
        return false;
    *ret_entry = (struct span){rest->data + sizeof size, size};
    *rest = (struct span){ret_entry->data + size, rest->size - sizeof size - size};
    return true;
}

struct field protobuf_find(struct span message, unsigned field) {
    for (struct field found; protobuf_next(&message, &found);)
        if (found.id == field)
            return found;
    return (struct field){0};
}
