/* Ranks remember their host's address, and bind and connect to it long after their start. In a copy
 * whose sockets have moved to another address, those calls follow them. */
#pragma once

#include <signal.h>

void moved_addresses_on_signal(const siginfo_t *info);
