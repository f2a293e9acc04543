/* What a caller may ask of the agent. A request is one message of JSON, which comes with a pidfd of
 * the caller and its three standard streams. So is each answer. */
#pragma once

#include <jansson.h>

#include "common/store/store.h"

#define AGENT_PROTOCOL 1
#define AGENT_REQUEST_MAX (128 * KIB)
#define AGENT_LIST_MAX 256
#define AGENT_TIMEOUT_MAX_MS (3600 * 1000)

enum {
    AGENT_FD_CALLER,
    AGENT_FD_STREAMS,
    AGENT_FD_COUNT = AGENT_FD_STREAMS + 3,
};

enum agent_command {
    AGENT_OPEN, /* gives the owner's store, to read */
    AGENT_FETCH,
    AGENT_DUMP,
    AGENT_RESTORE,
    AGENT_FORGET,
    AGENT_NAME,
    AGENT_UNNAME,
    AGENT_COMMAND_COUNT,
};

struct text_list {
    const char *items[AGENT_LIST_MAX];
    size_t count;
};

/* What a command does not take is zero. */
struct agent_request {
    enum agent_command command;
    uint64_t pid, timeout_ms, ready_port, keep;
    uint64_t compress; /* a codec, plus 1 */
    uint64_t kept;     /* an enum naming */
    uint64_t is_json, leave_running, by_signal, foreground, is_new_instance, confirms;
    const char *id, *tag, *engine, *device;
    const char *visible; /* CUDA_VISIBLE_DEVICES */
    const char *state;   /* XDG_STATE_HOME */
    struct text_list includes, values, ports;
};

json_t *agent_request_to_json(const struct agent_request *request);

/* Refuses anything that its command does not take. Start from {0}, and free it whatever the result.
 */
int agent_request_parse(const void *bytes, size_t size, struct agent_request *request);
void agent_request_free(struct agent_request *request);
