/* Proves that a snapshot replays, by starting snapctl again as a program that is restored from it
 * and does nothing else. */
#pragma once

/* The argv[0] that makes snapctl that program. */
#define VERIFY_BY_REPLAY_NAME "snapctl (replaying a snapshot)"

int verify_by_replay(const char *id, const char *store);

/* Returns an exit code. */
int verify_by_replay_main(void);
