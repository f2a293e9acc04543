/* A program remembers its ports, its sockets' paths and its host's address, and uses them long
 * after its start. In a copy whose sockets have moved, those calls follow them. */
#pragma once

#include <signal.h>

void moved_addresses_on_signal(const siginfo_t *info);
