#include <criterion/criterion.h>
#include <string.h>

#include "tools/snapctl/serve/http_framing.h"

#define GET                                                                                        \
    ">GET /a/path/that/is/longer/than/the/part/of/a/line/that/is/kept HTTP/1.1\r\nA: b\r\n\r\n"
#define OK "<HTTP/1.1 200 OK\r\n"
#define WHOLE "<HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nhi"
#define CHUNKED OK "Transfer-Encoding: chunked\r\n\r\n"

enum verdict {
    AT_REST,
    OWED,
    OPAQUE,
};

/* A turn starts with > if it is the client's. The verdict must not depend on how it is cut up. */
static void check(enum verdict verdict, const char *const *turns, int line) {
    static const size_t pieces[] = {1, 3, 1000};
    for (size_t i = 0; i < COUNT_OF(pieces); i++) {
        struct http_framing http_framing = {0};
        for (const char *const *turn = turns; *turn; turn++)
            for (size_t at = 1, size = strlen(*turn); at < size; at += pieces[i])
                http_framing_hear(&http_framing, **turn == '>', *turn + at,
                                  MIN(pieces[i], size - at));
        cr_expect_eq(http_framing_is_at_rest(&http_framing), verdict == AT_REST, "line %d", line);
        cr_expect_eq(http_framing.is_opaque, verdict == OPAQUE, "line %d", line);
    }
}

#define CHECK(verdict, ...) check(verdict, (const char *const[]){__VA_ARGS__, NULL}, __LINE__)

Test(http_framing, rests_after_whole_exchanges) {
    CHECK(AT_REST, ">");
    CHECK(AT_REST, GET, WHOLE, GET, WHOLE);
    CHECK(AT_REST, GET, GET, WHOLE, WHOLE);
    CHECK(AT_REST, GET, CHUNKED "a;x=y\r\n\r\n0\r\n\r\nabc\r\n0\r\nTrailer: 1\r\n\r\n");
    CHECK(AT_REST, GET, OK "Content-Length: 0\r\n\r\n");
    CHECK(AT_REST, GET, "<HTTP/1.1 304 Not Modified\r\nContent-Length: 9\r\n\r\n");
    CHECK(AT_REST, GET, ">HEAD / HTTP/1.1\r\n\r\n", WHOLE, OK, "<Content-Length: 9\r\n\r\n");
    CHECK(AT_REST, ">POST / HTTP/1.1\nContent-Length: 3\n\n", "<HTTP/1.1 100 Continue\r\n\r\n",
          ">\n\n\n", WHOLE);
    CHECK(AT_REST, ">POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nx\r\n0\r\n\r\n",
          "<HTTP/1.1 204 No Content\r\n\r\n");
}

Test(http_framing, a_reply_is_owed_until_its_last_byte) {
    CHECK(OWED, ">GE");
    CHECK(OWED, GET);
    CHECK(OWED, GET, GET, WHOLE);
    CHECK(OWED, GET, "<HTTP/1.1 103 Early Hints\r\n\r\n");
    CHECK(OWED, GET, OK "Content-Length: 3\r\n\r\nhi");
    CHECK(OWED, GET, CHUNKED "2\r\nhi\r\n");
    CHECK(OWED, GET, CHUNKED "0\r\n");
    CHECK(OWED, GET, OK "\r\nuntil it closes\r\n\r\n");
    CHECK(OWED, ">POST / HTTP/1.1\r\nContent-Length: 3\r\n\r\nx", WHOLE);
}

Test(http_framing, another_protocol_never_rests) {
    CHECK(OWED, ">\x16\x03\x01");
    CHECK(OPAQUE, ">\x16\x03\x01", "<\x16\x03\x03");
    CHECK(OPAQUE, ">\x16\x03\x01", "<\x16\x03\x03", ">\x17");
    CHECK(OPAQUE, "<220 a greeting\r\n");
    CHECK(OPAQUE, ">PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", "<\x04");
    CHECK(OPAQUE, GET, "<HTTP/1.1 101 Switching Protocols\r\n\r\n");
    CHECK(OPAQUE, ">CONNECT localhost:1 HTTP/1.1\r\n\r\n", WHOLE);
}

Test(http_framing, doubtful_framing_never_rests) {
    CHECK(OPAQUE, WHOLE);
    CHECK(OPAQUE, GET, WHOLE "!");
    CHECK(OPAQUE, GET, OK "Content-Length: -2\r\n\r\nhi");
    CHECK(OPAQUE, GET, OK "Content-Length: 99999999999999999999\r\n\r\n");
    CHECK(OPAQUE, GET, OK "Content-Length: 00000000000000000000000000000000000000002\r\n\r\n");
    CHECK(OPAQUE, GET, OK "Content-Length: 2\r\nContent-Length: 2\r\n\r\nhi");
    CHECK(OPAQUE, GET, OK "Transfer-Encoding: gzip\r\n\r\n0\r\n\r\n");
    CHECK(OPAQUE, GET, CHUNKED "1\r\nhi\r\n0\r\n\r\n");
    CHECK(OPAQUE, GET, CHUNKED "\r\n\r\n");
}
