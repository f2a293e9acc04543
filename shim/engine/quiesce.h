/* Closes the gate, and waits for calls and queued work. A failure opens it again. */
#pragma once

#include <stdint.h>

int quiesce(uint64_t deadline_ns);
