/* Answers one connection. For a dump or a restore it forks a child, which joins the caller's
 * namespaces and control groups and calls what root's snapctl does. The worker stays on the host,
 * watches the caller and the quota, and is the only one to reach the remote. */
#pragma once

#include "tools/snapctl/agent/settings.h"

_Noreturn void worker_run(const struct agent_settings *settings, int connection);

/* Tells the caller to try again, and leaves the connection open. */
void worker_turn_away(int connection);
