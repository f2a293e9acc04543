#include "tools/snapctl/base/text.h"

#include <inttypes.h>
#include <time.h>
#include <wchar.h>

#include "tools/snapctl/base/output.h"

#define WORD_MAX 32

struct short_text short_text(const char *format, ...) {
    struct short_text result;
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(result.text, sizeof result.text, format, arguments);
    va_end(arguments);
    return result;
}

struct short_text number_text(uint64_t number) {
    return short_text("%" PRIu64, number);
}

struct short_text address_text(uint64_t address) {
    return short_text("0x%" PRIx64, address);
}

struct short_text duration_text(uint64_t duration_ns) {
    double ms = (double)duration_ns / NS_PER_MS;
    if (ms >= 999.5)
        return short_text("%.2f s", ms / 1000);
    return short_text("%.*f ms", ms < 9.95, ms);
}

static struct short_text time_text(uint64_t time_ns, bool utc) {
    time_t seconds = (time_t)(time_ns / NS_PER_S);
    struct tm parts;
    struct short_text result = {""};
    if (utc && gmtime_r(&seconds, &parts))
        (void)strftime(result.text, sizeof result.text, "%FT%TZ", &parts);
    else if (localtime_r(&seconds, &parts))
        (void)strftime(result.text, sizeof result.text, "%F %T", &parts);
    return result;
}

struct short_text local_time_text(uint64_t time_ns) {
    return time_text(time_ns, false);
}

struct short_text utc_time_text(uint64_t time_ns) {
    return time_text(time_ns, true);
}

struct short_text cuda_version_text(unsigned version) {
    return short_text("%u.%u", version / 1000, version % 1000 / 10);
}

char *text_vformat(const char *format, va_list arguments) {
    char *text;
    return must(vasprintf(&text, format, arguments) < 0 ? NULL : text);
}

char *text_format(const char *format, ...) {
    return TEXT_OF_ARGUMENTS(format);
}

/* The length of the character at `text`, or 0 if it is invalid. The locale has no say. */
static size_t decode(const char *text, uint32_t *ret_code) {
    static const uint32_t lowest[] = {0, 0, 0x80, 0x800, 0x10000};
    const unsigned char *bytes = (const unsigned char *)text;
    size_t length = 0;
    while (bytes[0] & 0x80U >> length)
        length++;
    *ret_code = bytes[0] & 0x7fU >> length;
    if (length == 0)
        return 1;
    if (length == 1 || length > 4)
        return 0;

    for (size_t i = 1; i < length; i++) {
        if ((bytes[i] & 0xc0) != 0x80)
            return 0;
        *ret_code = *ret_code << 6 | (bytes[i] & 0x3fU);
    }
    bool surrogate = *ret_code >= 0xd800 && *ret_code <= 0xdfff;
    return *ret_code < lowest[length] || *ret_code > 0x10ffff || surrogate ? 0 : length;
}

/* Includes the characters that break a line, or reverse the direction of what follows. */
static bool is_control(uint32_t code) {
    return code < 0x20 || (code >= 0x7f && code < 0xa0) || (code >= 0x2028 && code <= 0x202e) ||
           (code >= 0x2066 && code <= 0x2069);
}

static char *rewrite(const char *text, bool printable) {
    char *result = allocate(strlen(text) + 1, 4), *end = result;
    while (*text) {
        uint32_t code;
        size_t length = decode(text, &code);
        bool kept = length && !(printable && is_control(code));
        if (kept)
            end = mempcpy(end, text, length);
        else if (printable)
            end += snprintf(end, 5, "\\x%02x", (unsigned char)*text);
        else
            end = stpcpy(end, "\uFFFD");
        text += kept ? length : 1;
    }
    return result;
}

char *text_printable(const char *text) {
    return rewrite(text, true);
}

char *text_valid(const char *text) {
    return rewrite(text, false);
}

char *text_one_line(const char *lines) {
    char *result = allocate(strlen(lines) + 1, 2), *end = result;
    for (; *lines; lines++) {
        if (*lines != '\n')
            *end++ = *lines;
        else if (lines[1])
            end = stpcpy(end, "; ");
    }
    return result;
}

size_t text_width(const char *text) {
    size_t width = 0;
    while (*text) {
        uint32_t code;
        size_t length = decode(text, &code);
        int columns = wcwidth((wchar_t)code);
        width += columns < 0 ? 1 : (size_t)columns;
        text += MAX(length, 1);
    }
    return width;
}

/* How many insertions, deletions, changes and swaps of neighbours turn one word into the other. */
static size_t edit_distance(const char *a, const char *b) {
    size_t rows = strlen(a), columns = strlen(b), cost[WORD_MAX + 1][WORD_MAX + 1] = {{0}};
    if (rows > WORD_MAX || columns > WORD_MAX)
        return SIZE_MAX;
    for (size_t i = 0; i <= rows; i++)
        for (size_t j = 0; j <= columns; j++) {
            size_t best = i + j;
            if (i && j) {
                best = MIN(cost[i - 1][j], cost[i][j - 1]) + 1;
                best = MIN(best, cost[i - 1][j - 1] + (a[i - 1] != b[j - 1]));
            }
            if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
                best = MIN(best, cost[i - 2][j - 2] + 1);
            cost[i][j] = best;
        }
    return cost[rows][columns];
}

/* Such as "ls" for "list". */
static bool abbreviates(const char *typed, const char *word) {
    if (strlen(typed) < 2 || *typed != *word)
        return false;
    for (; *word; word++)
        typed += *typed == *word;
    return !*typed;
}

void suggestion_offer(struct suggestion *suggestion, const char *word) {
    const char *typed = suggestion->typed;
    size_t distance = edit_distance(typed, word);
    if (distance > (strlen(typed) > 4 ? 2U : 1U) && !abbreviates(typed, word))
        return;
    distance += *typed == *word ? 0 : 2; /* the first letter is seldom the wrong one */
    if (!suggestion->best || distance < suggestion->distance) {
        suggestion->best = word;
        suggestion->distance = distance;
    }
}

bool path_is_under(const char *path, const char *folder) {
    size_t length = strlen(folder);
    while (length && folder[length - 1] == '/')
        length--;
    return length && strncmp(path, folder, length) == 0 && (!path[length] || path[length] == '/');
}
