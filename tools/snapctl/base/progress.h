/* One line on stderr that says what is under way, drawn only when that is a terminal. Whatever
 * base/output.h prints wipes it first. */
#pragma once

#include <stdint.h>

/* Call these as often as is handy. A total of 0 is one that is not known yet. Of two threads' bars,
 * the one that came first is shown. */
void progress_show(const char *label, uint64_t done_bytes, uint64_t total_bytes);
void progress_show_wait(const char *label);

/* Ends a bar or a wait. */
void progress_clear(void);

/* Names long work as a whole, which is then shown between its bars and waits. */
void progress_start(const char *label);

/* Ends that too. Call it before printing by other means. */
void progress_stop(void);

/* Empties the line until the next of these calls. */
void progress_wipe(void);

/* Draws nothing from now on, for when the terminal is another program's. */
void progress_hide(void);
