/* Polls a server until it is ready to be dumped. */
#pragma once

#include <stdint.h>
#include <sys/types.h>

/* Refuses all but [http://]HOST[:PORT][/PATH], tcp://[HOST]:PORT and a port alone. */
int ready_check_url(const char *url);

/* That of a URL which has passed the check. */
uint16_t ready_port(const char *url);

/* Waits until the process or one below it listens there, in its own network namespace, and for HTTP
 * until it answers with a status of 2xx. Gives up if the process ends. */
int ready_await(const char *url, pid_t pid, uint64_t timeout_ms);
