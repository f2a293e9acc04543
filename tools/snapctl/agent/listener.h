/* Takes connections, forks a worker for each, and does nothing else. So no client can hold it up,
 * and the workers outlive it. */
#pragma once

#include "tools/snapctl/agent/settings.h"

/* Takes the place of any agent that has the socket. */
int agent_listen(const struct agent_settings *settings, int *ret_socket);

/* Returns only a failure. */
int agent_serve(const struct agent_settings *settings, int socket);
