/* Where callers find the agent. */
#pragma once

#include <stdbool.h>

#define AGENT_VARIABLE "GPUSNAP_AGENT"
#define AGENT_FOLDER "/run/gpusnap-agent"
#define AGENT_SOCKET AGENT_FOLDER "/socket"

/* Whether this process is to use an agent, which may be restarting just now. Root never is. */
bool agent_is_set_up(void);
