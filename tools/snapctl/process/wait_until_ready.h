/* Polls a server's URL until the server is ready to be dumped. */
#pragma once

#include <stdint.h>
#include <sys/types.h>

/* Refuses all but http://HOST[:PORT][/PATH]. The scheme may be left out. */
int ready_check_url(const char *url);

/* Asks until the URL answers with a status of 2xx. Gives up if the process ends. */
int ready_await(const char *url, pid_t pid, uint64_t timeout_ms);
