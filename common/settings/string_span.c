#include "common/settings/string_span.h"

#include <string.h>

struct span span_trim(const char *start, size_t length) {
    for (; length && strchr(SPACES, *start); length--)
        start++;
    while (length && strchr(SPACES, start[length - 1]))
        length--;
    return (struct span){start, length};
}

struct span span_trimmed(const char *text) {
    return span_trim(text, strlen(text));
}

static int lower(char letter) {
    return letter >= 'A' && letter <= 'Z' ? letter - 'A' + 'a' : letter;
}

bool span_take_word(struct span *span, const char *word) {
    size_t length = strlen(word);
    for (size_t i = 0; i < length; i++)
        if (i == span->length || lower(span->start[i]) != lower(word[i]))
            return false;
    *span = (struct span){span->start + length, span->length - length};
    return true;
}

bool span_is(struct span span, const char *word) {
    return span_take_word(&span, word) && span.length == 0;
}

bool span_take_digit(struct span *span, unsigned base, unsigned *ret_digit) {
    static const char digits[] = "0123456789abcdef";
    const char *found = span->length ? memchr(digits, lower(*span->start), base) : NULL;
    if (!found)
        return false;
    *ret_digit = (unsigned)(found - digits);
    *span = (struct span){span->start + 1, span->length - 1};
    return true;
}

bool span_take_integer(struct span *span, unsigned base, uint64_t *ret_value) {
    const char *start = span->start;
    uint64_t value = 0;
    for (unsigned digit; span_take_digit(span, base, &digit);)
        if (__builtin_mul_overflow(value, base, &value) ||
            __builtin_add_overflow(value, digit, &value))
            return false;
    *ret_value = value;
    return span->start != start;
}

bool span_is_off(struct span span) {
    return span_is(span, "none") || span_is(span, "off");
}
