/* Socket activation and readiness, as sd_listen_fds(3) and sd_notify(3) describe them. */
#pragma once

#include <stddef.h>

#define SYSTEMD_FIRST_FD 3

/* Counts the listening sockets that were passed to this very process, and makes them not block. */
int systemd_take_sockets(size_t most, size_t *ret_count);

/* Such as "READY=1". Does nothing if no one asked to be told. */
void systemd_notify(const char *state);
