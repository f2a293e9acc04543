/* What comes from programs, peers and people. */
#include "common/module/image.h"
#include "common/protocol/protocol.h"
#include "tests/fuzz/fuzz.h"
#include "tools/snapctl/criu/protobuf.h"
#include "tools/snapctl/serve/http_framing.h"

#define ENDS(text) (memchr(text, 0, sizeof(text)) != NULL)

/* tools/fuzz gives it the test programs' images to start from. */
static void fuzz_image(const uint8_t *bytes, size_t size) {
    CLEANUP(image_symbols_free) struct image_symbols symbols = {0};
    if (!is_accepted(image_symbols_read(&(struct image_source){bytes, -1, 0, size}, 90, &symbols)))
        return;
    for (size_t i = 1; i < symbols.global_count; i++)
        REQUIRE(strcmp(symbols.globals[i - 1].name, symbols.globals[i].name) <= 0);
    for (size_t i = 1; i < symbols.kernel_count; i++)
        REQUIRE(strcmp(symbols.kernels[i - 1], symbols.kernels[i]) <= 0);
}

/* Messages have a fixed size, so a short input is repeated to fill one. */
static void fill(void *message, size_t message_size, const uint8_t *bytes, size_t size) {
    for (size_t at = 0; at < message_size; at += size)
        memcpy((char *)message + at, bytes, MIN(size, message_size - at));
}

static void check_reply(const struct reply *reply, enum step step) {
    const struct process_status *status = &reply->status;
    const struct report *report = &reply->report;
    REQUIRE(ENDS(reply->text) && reply->outcome <= OUTCOME_MISSING);
    if (step == STEP_STATUS) {
        REQUIRE(ENDS(status->state) && ENDS(status->engine) && ENDS(status->reasons));
        REQUIRE(ENDS(status->signal) && ENDS(status->snapshot) && ENDS(status->store));
        REQUIRE(ENDS(status->pool));
    } else if (step == STEP_TIES || step == STEP_RANKS) {
        REQUIRE(reply->ranks.count <= COUNT_OF(reply->ranks.pids));
    } else if (step != STEP_STATS) {
        REQUIRE(ENDS(report->engine) && ENDS(report->info.id) && ENDS(report->info.tag));
        REQUIRE(report->gpu_need_count <= COUNT_OF(report->gpu_needs));
        REQUIRE(report->info.for_suspend + report->info.for_dump + report->info.partial <= 3);
        for (size_t i = 0; i < report->phase_count; i++)
            REQUIRE(ENDS(report->phases[i].name));
    }
}

static void fuzz_control(const uint8_t *bytes, size_t size) {
    if (size < 2)
        return;
    struct request request;
    struct reply reply;
    fill(&request, sizeof request, bytes + 1, size - 1);
    fill(&reply, sizeof reply, bytes + 1, size - 1);
    request.step = *bytes;
    control_bound_request(&request);
    REQUIRE(ENDS(request.engine) && ENDS(request.snapshot) && ENDS(request.tag) &&
            ENDS(request.store));
    REQUIRE(request.step != STEP_NOTIFY || ENDS(request.result.text));
    REQUIRE(request.step != STEP_REPLAY || request.moves.count <= COUNT_OF(request.moves.pairs));
    control_bound_reply(&reply, request.step);
    check_reply(&reply, request.step);
}

static void fuzz_setting(const uint8_t *bytes, size_t size) {
    AUTO_FREE char *text = strndup((const char *)bytes, size);
    char path[PATH_MAX], pool[POOL_NAME_SIZE];
    uint64_t first, second;
    int signal;
    if (is_accepted(parse_signal(text, &signal)) && signal) {
        char name[16];
        int again;
        signal_name(signal, name);
        REQUIRE(parse_signal(name, &again) == 0 && again == signal);
    }
    (void)is_accepted(parse_idle(text, &first));
    (void)is_accepted(parse_limit(text, &first));
    (void)is_accepted(parse_pool(text, pool));
    if (is_accepted(parse_arena(text, &first, &second)))
        REQUIRE(second > 0 && first + 2 * second > first);
    if (*text != '~' &&
        is_accepted(parse_path(text, path))) /* a user's name may go to the network */
        REQUIRE(*path == '/');
}

static void seed_setting(void) {
    const char *const values[] = {"SIGUSR2", "RTMIN+1", "1.5s", "8GiB", "0x200000000000,1T"};
    for (size_t i = 0; i < COUNT_OF(values); i++)
        add_seed(values[i], strlen(values[i]));
}

/* The sides take turns at each NUL. How the bytes are cut up must make no difference. */
static void fuzz_http(const uint8_t *bytes, size_t size) {
    struct http_framing whole = {0}, bytewise = {0};
    const char *text = (const char *)bytes, *end = text + size;
    for (bool from_client = true; text < end; from_client = !from_client) {
        size_t length = strnlen(text, (size_t)(end - text));
        if (length)
            http_framing_hear(&whole, from_client, text, length);
        for (size_t i = 0; i < length; i++)
            http_framing_hear(&bytewise, from_client, text + i, 1);
        text += MIN(length + 1, (size_t)(end - text));
    }
    REQUIRE(http_framing_is_at_rest(&whole) == http_framing_is_at_rest(&bytewise));
    REQUIRE(whole.is_opaque == bytewise.is_opaque);
    (void)is_accepted(http_framing_is_at_rest(&whole) ? 0
                                                      : fail(OUTCOME_FAILED, "it is in mid-talk"));
}

static void seed_http(void) {
    static const char http_framing[] = "POST / HTTP/1.1\r\nContent-Length: 2\r\n\r\nhi\0"
                                       "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
                                       "2\r\nho\r\n0\r\n\r\n";
    add_seed(http_framing, sizeof http_framing - 1);
}

static void fuzz_protobuf(const uint8_t *bytes, size_t size) {
    const char *start = (const char *)bytes;
    struct span rest = {start, size};
    for (struct field field; protobuf_next(&rest, &field);)
        REQUIRE(!field.bytes.size ||
                (field.bytes.data > start &&
                 field.bytes.size <= size - (size_t)(field.bytes.data - start)));
}

const struct target message_targets[] = {
    {"image", fuzz_image, NULL},
    {"control", fuzz_control, NULL},
    {"setting", fuzz_setting, seed_setting},
    {"http", fuzz_http, seed_http},
    {"protobuf", fuzz_protobuf, NULL},
    {0},
};
