/* Turns values, and bytes that came from anywhere, into text that is safe to show. */
#pragma once

#include <stdarg.h>

#include "common/base/util.h"

/* Used in place, like size_text(): printf("%s", address_text(a).text). */
struct short_text {
    char text[32];
};

__attribute__((format(printf, 1, 2))) struct short_text short_text(const char *format, ...);
struct short_text number_text(uint64_t number);
struct short_text address_text(uint64_t address);
struct short_text duration_text(uint64_t duration_ns);
struct short_text local_time_text(uint64_t time_ns);
struct short_text utc_time_text(uint64_t time_ns);
struct short_text cuda_version_text(unsigned version);

/* The caller frees what the next six return. */

__attribute__((format(printf, 1, 2))) char *text_format(const char *format, ...);
__attribute__((format(printf, 1, 0))) char *text_vformat(const char *format, va_list arguments);

/* The same, of the arguments that follow `format` in the calling function. */
#define TEXT_OF_ARGUMENTS(format)                                                                  \
    __extension__({                                                                                \
        va_list arguments_;                                                                        \
        va_start(arguments_, format);                                                              \
        char *text_ = text_vformat(format, arguments_);                                            \
        va_end(arguments_);                                                                        \
        text_;                                                                                     \
    })

/* Spells each byte of a control character, or of invalid UTF-8, as \xNN. */
char *text_printable(const char *text);

/* Replaces each byte of invalid UTF-8 with U+FFFD. */
char *text_valid(const char *text);

/* Joins lines with "; ". */
char *text_one_line(const char *lines);

/* Whether the path is that folder, or is inside it. */
bool path_is_under(const char *path, const char *folder);

/* The terminal columns that printable text takes. */
size_t text_width(const char *text);

/* Finds what a mistyped word was meant to be. Start from {.typed = ...}. */
struct suggestion {
    const char *typed;
    const char *best; /* NULL while nothing offered is near */
    size_t distance;
};

void suggestion_offer(struct suggestion *suggestion, const char *word);
