#pragma once

#include <stdint.h>

/* Closes the gate and waits for all queued GPU work. Even a failure may leave the gate closed. */
int quiesce(uint64_t deadline_ns);

/* After that, lets the program make up to this many more launches, and waits for them. */
void quiesce_advance(uint64_t launches, uint64_t deadline_ns);
