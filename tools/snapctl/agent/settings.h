/* What the administrator has started the agent with. */
#pragma once

#include <limits.h>
#include <stdint.h>

struct agent_settings {
    char socket[PATH_MAX];
    char folder[PATH_MAX]; /* which has one for each owner */
    uint64_t quota_bytes;
    const char *remote, *rclone; /* or NULL */
    uint64_t remote_timeout_ms;
    unsigned transfers;
};
