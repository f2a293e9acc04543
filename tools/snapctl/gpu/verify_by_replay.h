/* Proves that a snapshot replays, by starting snapctl again as a program that is restored from it
 * and does nothing else. */
#pragma once

/* The argv[0] that makes snapctl that program. */
#define REHEARSAL_NAME "snapctl (replaying a snapshot)"

int rehearse(const char *id, const char *store);

/* Returns an exit code. */
int rehearsal_main(void);
