/* Reseeds a copy's random generators, before the program can draw from them. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <ucontext.h>

/* Each thread of a copy calls this from the signal's handler, before anything else. */
void reseed_on_signal(uint64_t value, bool is_retry, ucontext_t *context);
