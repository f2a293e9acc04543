/* The temporary folders for files on their way to or from a remote. */
#pragma once

#include <stddef.h>

#include "tools/snapctl/base/tmpdir.h"

/* In the store, if that is this user's and writable; otherwise, or with NULL, in TMPDIR. Until it
 * is closed, a signal that would end snapctl is put off: see staging_check_interruption(). */
int staging_open(struct tmpdir *staging, const char *store_path);

/* The lasting one in which a snapshot's packs arrive. Waits for another pull that has it, for as
 * long as that one moves. */
int staging_open_for_pull(struct tmpdir *staging, const char *store_path, const char *id,
                          uint64_t timeout_ms);

/* The one inside a remote folder, which it may have to make, in which pushed files arrive. It is
 * this host's and user's first that no other push has, so an interrupted push finds it again. */
int staging_open_for_push(struct tmpdir *staging, const char *remote_path);

/* Deletes those in the folder that this user's transfers have abandoned. */
void staging_sweep(const char *path);

/* Lets such a signal take effect, as does closing the last one. */
void staging_release_signals(void);
void staging_close(struct tmpdir *staging);

/* Fails once such a signal has come. */
int staging_check_interruption(void);

/* Creates or empties a file, and the folder that it is in. */
int staging_create(const struct tmpdir *staging, const char *name, int *ret_fd);
int staging_write(const struct tmpdir *staging, const char *name, const void *data, size_t size);
