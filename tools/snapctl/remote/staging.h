/* A private folder for files on their way to or from a remote. Its owner holds a lock on it, so
 * that the next transfer can delete what a killed one left. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct staging {
    char *path;
    int fd, lock;
    bool lasts; /* it stays when it is closed */
};

#define STAGING_CLOSED ((struct staging){.fd = -1, .lock = -1})

/* In the store, if that is this user's and writable; otherwise, or with NULL, in TMPDIR. Until it
 * is closed, a signal that would end snapctl is put off: see staging_check_interruption(). */
int staging_open(struct staging *staging, const char *store_path);

/* The lasting one in which a snapshot's packs arrive. Waits for another pull that has it. */
int staging_open_for_pull(struct staging *staging, const char *store_path, const char *id,
                          uint64_t timeout_ms);

/* The one inside a remote folder, which it may have to make, in which pushed files arrive. It is
 * the first of this host's and user's that no other push has, so an interrupted one finds it again.
 */
int staging_open_for_push(struct staging *staging, const char *remote_path);

/* Deletes those in the folder that this user's transfers have abandoned. */
void staging_sweep(const char *path);

/* Closing the last one lets such a signal take effect. */
void staging_close(struct staging *staging);

/* Fails once such a signal has come. */
int staging_check_interruption(void);

/* Creates or empties a file, and the folder that it is in. */
int staging_create(const struct staging *staging, const char *name, int *ret_fd);
int staging_write(const struct staging *staging, const char *name, const void *data, size_t size);
