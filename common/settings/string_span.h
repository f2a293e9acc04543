/* Scans typed text. This runs inside other people's programs, so it ignores their locale. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define SPACES " \t\r\n"

/* A part of a string, not ended by a NUL. */
struct span {
    const char *start;
    size_t length;
};

struct span span_trim(const char *start, size_t length);
struct span span_trimmed(const char *text);

/* Words match in either case. */
bool span_is(struct span span, const char *word);
bool span_is_off(struct span span);

/* Each steps over what it takes. An integer has a digit, and does not overflow. */
bool span_take_word(struct span *span, const char *word);
bool span_take_digit(struct span *span, unsigned base, unsigned *ret_digit);
bool span_take_integer(struct span *span, unsigned base, uint64_t *ret_value);
