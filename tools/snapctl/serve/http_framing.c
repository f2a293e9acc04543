#include "tools/snapctl/serve/http_framing.h"

#include <ctype.h>
#include <strings.h>

#define REPLY_START "HTTP/1."
#define OPEN_MAX 64 /* the bits of `heads` */

static const char *header_value(const char *line, const char *name) {
    size_t length = strlen(name);
    return strncasecmp(line, name, length) ? NULL : line + length + strspn(line + length, " \t");
}

static bool read_size(const char *text, int base, uint64_t *ret_size) {
    char *end;
    *ret_size = strtoull(text, &end, base);
    return isxdigit((unsigned char)*text) && end > text && *ret_size < INT64_MAX &&
           strchr("; \t", *end);
}

static void end_message(struct http_framing *http, struct framing *framing) {
    if (framing == &http->replies && framing->status >= 200) {
        http->open_count--;
        http->heads >>= 1;
    }
    *framing = (struct framing){0};
}

/* Each of the next four returns whether the connection is still understood. */

static bool take_first_line(struct http_framing *http, struct framing *framing) {
    const char *line = framing->line;
    framing->part = PART_HEADERS;
    if (framing == &http->replies) {
        http->has_replied = true;
        http->is_closing |= text_starts_with(line, "HTTP/1.0");
        framing->status = (unsigned)strtoul(strchrnul(line, ' '), NULL, 10);
        return framing->status >= 100 && framing->status != 101 && http->open_count;
    }
    if (!*line || text_starts_with(line, "CONNECT ") || http->open_count == OPEN_MAX)
        return false;
    http->heads |= (uint64_t)text_starts_with(line, "HEAD ") << http->open_count++;
    return true;
}

static void end_headers(struct http_framing *http, struct framing *framing) {
    bool is_reply = framing == &http->replies;
    unsigned status = framing->status;
    bool may_have_body =
        !is_reply || (status >= 200 && status != 204 && status != 304 && !(http->heads & 1));
    if (may_have_body && framing->is_chunked)
        framing->part = PART_CHUNK_SIZE;
    else if (may_have_body && framing->body_size)
        framing->skip = framing->body_size;
    else if (may_have_body && is_reply && !framing->has_size)
        framing->part = PART_UNTIL_CLOSE;
    else
        end_message(http, framing);
}

static bool take_header(struct http_framing *http, struct framing *framing, bool is_whole) {
    http->is_closing |=
        strcasestr(header_value(framing->line, "Connection:") ?: "", "close") != NULL;
    const char *size = header_value(framing->line, "Content-Length:");
    const char *coding = header_value(framing->line, "Transfer-Encoding:");
    if (!size && !coding)
        return true;
    if (!is_whole || framing->has_size || framing->is_chunked)
        return false;
    framing->has_size = size && read_size(size, 10, &framing->body_size);
    framing->is_chunked = coding && strcasecmp(coding, "chunked") == 0;
    return framing->has_size || framing->is_chunked;
}

static bool take_line(struct http_framing *http, struct framing *framing) {
    size_t length = framing->line_length;
    bool is_whole = length < sizeof framing->line;
    if (is_whole && length && framing->line[length - 1] == '\r')
        length--;
    framing->line[MIN(length, sizeof framing->line - 1)] = '\0';
    framing->line_length = 0;

    if (framing->part == PART_FIRST_LINE)
        return take_first_line(http, framing);
    if (framing->part == PART_CHUNK_SIZE) {
        bool is_size = read_size(framing->line, 16, &framing->skip);
        framing->part = framing->skip ? PART_CHUNK_END : PART_TRAILERS;
        return is_size;
    }
    if (framing->part == PART_CHUNK_END) {
        framing->part = PART_CHUNK_SIZE;
        return !length;
    }
    if (length)
        return framing->part == PART_TRAILERS || take_header(http, framing, is_whole);
    if (framing->part == PART_HEADERS)
        end_headers(http, framing);
    else
        end_message(http, framing);
    return true;
}

/* Another protocol may never end a line, so a reply's first bytes are judged as they come. */
static bool take_byte(struct http_framing *http, struct framing *framing, char byte) {
    size_t at = framing->line_length;
    if (framing == &http->replies && framing->part == PART_FIRST_LINE && at < strlen(REPLY_START) &&
        byte != REPLY_START[at])
        return false;
    if (byte == '\n')
        return take_line(http, framing);
    if (at < sizeof framing->line)
        framing->line[framing->line_length++] = byte;
    return true;
}

void http_framing_hear(struct http_framing *http, bool from_client, const char *bytes,
                       size_t size) {
    struct framing *framing = from_client ? &http->requests : &http->replies;
    for (size_t at = 0; at < size && !http->is_opaque && framing->part != PART_UNTIL_CLOSE;) {
        if (!framing->skip) {
            http->is_opaque = !take_byte(http, framing, bytes[at++]);
            continue;
        }
        size_t skipped = MIN(framing->skip, size - at);
        at += skipped;
        framing->skip -= skipped;
        if (!framing->skip && framing->part == PART_HEADERS)
            end_message(http, framing);
    }
}

static bool is_between_messages(const struct framing *framing) {
    return framing->part == PART_FIRST_LINE && !framing->line_length;
}

bool http_framing_is_at_rest(const struct http_framing *http) {
    return !http->is_opaque && !http->open_count && is_between_messages(&http->requests) &&
           is_between_messages(&http->replies);
}

bool http_framing_expects_request(const struct http_framing *http) {
    return http->has_replied && !http->is_opaque && is_between_messages(&http->requests);
}
