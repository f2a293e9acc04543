/* Follows the bytes of a connection, to tell whether a reply is owed, and whether another copy
 * could carry on. It knows where HTTP/1 messages end. Anything else, or in doubt, is opaque. */
#pragma once

#include "common/base/util.h"

enum framing_part {
    PART_FIRST_LINE,
    PART_HEADERS,
    PART_CHUNK_SIZE,
    PART_CHUNK_END,
    PART_TRAILERS,
    PART_UNTIL_CLOSE,
};

struct framing {
    enum framing_part part; /* what comes after `skip` */
    uint64_t skip;          /* bytes of a body or a chunk that are still to come */
    char line[48];          /* the start of the line so far */
    size_t line_length;
    uint64_t body_size;
    bool has_size, is_chunked;
    unsigned status;
};

/* Start from {0}. */
struct http_framing {
    struct framing requests, replies;
    unsigned open_count; /* requests that have begun, and whose replies have not ended */
    uint64_t heads;      /* a bit for each of them, oldest lowest: whether it is a HEAD */
    bool is_opaque;
    bool has_replied; /* so it is surely HTTP */
    bool is_closing;  /* a side has said so, and the client may be waiting for that */
};

void http_framing_hear(struct http_framing *http, bool from_client, const char *bytes, size_t size);

/* Whether nothing has been said, or only whole HTTP/1 exchanges, which leave no state behind.
 * Otherwise a reply may be owed. */
bool http_framing_is_at_rest(const struct http_framing *http);

/* Whether the client's next byte would begin a request. */
bool http_framing_expects_request(const struct http_framing *http);
