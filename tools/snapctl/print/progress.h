/* A bar on stderr, drawn only when that is a terminal. For one thread at a time. */
#pragma once

#include <stdint.h>

/* With a total of 0, shows the label alone. Call it as often as is handy. */
void progress_show(const char *label, uint64_t done_bytes, uint64_t total_bytes);

/* Call before printing anything else. */
void progress_clear(void);
