/* What any user can send to the agent. */
#include "tests/fuzz/fuzz.h"
#include "tools/snapctl/agent/request.h"
#include "tools/snapctl/base/output.h"

#define AUTO_REQUEST CLEANUP(agent_request_free)

static char *encode(const struct agent_request *request) {
    AUTO_JSON json_t *json = agent_request_to_json(request);
    return json_dumps(json, JSON_COMPACT);
}

/* What is accepted is safe to use as it is, and says the same when it is sent again. */
static void fuzz_request(const uint8_t *bytes, size_t size) {
    AUTO_REQUEST struct agent_request request = {0}, again = {0};
    if (!is_accepted(agent_request_parse(bytes, size, &request)))
        return;
    REQUIRE(request.command < AGENT_COMMAND_COUNT && request.timeout_ms <= AGENT_TIMEOUT_MAX_MS);
    REQUIRE(!request.id ||
            (strlen(request.id) == SNAPSHOT_ID_SIZE - 1 && !strchr(request.id, '/')));
    REQUIRE(!request.tag || strlen(request.tag) < SNAPSHOT_TAG_SIZE);
    REQUIRE(!request.state || *request.state == '/');
    REQUIRE((request.pid > 0) == (request.command == AGENT_DUMP) && request.pid <= INT_MAX);
    for (size_t i = 0; i < request.includes.count; i++)
        REQUIRE(*request.includes.items[i] == '/' && strlen(request.includes.items[i]) < PATH_MAX);
    AUTO_FREE char *first = encode(&request);
    REQUIRE(agent_request_parse(first, strlen(first), &again) == 0);
    AUTO_FREE char *second = encode(&again);
    REQUIRE(strcmp(first, second) == 0);
}

static void seed_requests(void) {
    static const struct agent_request requests[] = {
        {AGENT_OPEN, .is_json = 1},
        {AGENT_FETCH, .tag = "latest"},
        {AGENT_DUMP, .pid = 7, .timeout_ms = 30000, .keep = 2, .tag = "warm", .engine = "auto",
         .includes = {{"/data", "/\xff"}, 2}},
        {AGENT_RESTORE, .id = "0123456789abcdef", .foreground = 1, .device = "0", .state = "/s",
         .values = {{"a=b"}, 1}, .ports = {{"80=0"}, 1}},
        {AGENT_FORGET, .id = "0123456789abcdef", .kept = 1},
        {AGENT_NAME, .id = "0123456789abcdef", .tag = "prod"},
    };
    for (size_t i = 0; i < COUNT_OF(requests); i++) {
        AUTO_FREE char *text = encode(&requests[i]);
        add_seed(text, strlen(text));
    }
}

const struct target agent_targets[] = {{"agent-request", fuzz_request, seed_requests}, {0}};
