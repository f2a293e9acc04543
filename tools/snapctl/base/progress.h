/* A bar on stderr, drawn only when that is a terminal. For one thread at a time. */
#pragma once

#include <stdint.h>

/* Call these as often as is handy. A total of 0 is one that is not known yet. */
void progress_show(const char *label, uint64_t done_bytes, uint64_t total_bytes);
void progress_show_wait(const char *label);

/* Call before printing anything else. */
void progress_clear(void);

/* Draws nothing from now on, for when the terminal is another program's. */
void progress_hide(void);
