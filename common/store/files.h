/* The store's descriptors and file names. Every descriptor is opened and closed here, so that a
 * forked child can drop them all. Unless they say otherwise, functions return 0 or a negative
 * errno. */
#pragma once

#include <sys/uio.h>

#include "common/base/util.h"

#define AUTO_FILE CLEANUP(file_close)
#define AUTO_LOCKED_FILE CLEANUP(file_close_locked)

#define ID_DIGITS 16

/* An id in hex, and a suffix. */
struct file_name {
    char text[32];
};
struct file_name file_name(uint64_t id, const char *suffix);

/* Whether `text` is an id, in either case, followed by just `suffix`. */
bool file_name_parse(const char *text, const char *suffix, uint64_t *ret_id);

/* From now on, what this process makes can be read by whoever can reach it. */
void store_files_make_readable(void);

/* Returns a descriptor, or a negative errno. */
int file_open(int folder, const char *name, int flags);

/* Takes over a descriptor that was not opened here. Returns as file_open() does. */
int file_adopt(int fd);

/* Creates a file under a new random id. Returns its descriptor, or a negative errno. */
int file_create(int folder, const char *suffix, uint64_t *ret_id);

/* Closes *fd unless it is negative, and sets it to -1. */
int file_close(int *fd);

/* The same for one that may hold a lock, which a child that is being forked must not keep. */
void file_close_locked(int *fd);

/* Takes an flock(), trying at least once; -EWOULDBLOCK at the deadline. Where the file system has
 * no locks a shared one is granted, since nobody can get the exclusive one. */
int file_lock(int fd, int operation, uint64_t deadline_ns);

/* Fails with -EFBIG where the write would raise SIGXFSZ. */
int file_write(int fd, const void *data, size_t size, uint64_t offset);

/* The same for pieces that are to lie side by side. */
int file_write_pieces(int fd, const struct iovec *pieces, size_t count, uint64_t offset);

/* Whether its file system is tmpfs or ramfs. */
bool file_is_in_memory(int fd);

/* A file system that has no such thing as syncing this file counts as success. */
int file_sync(int fd);

/* Calls `visit` with each name, until it returns other than 0. Returns that, or a failure. A
 * folder that is negative or was deleted is empty. */
int folder_each(int folder, int (*visit)(void *context, const char *name), void *context);

/* Makes the folder and its parents, private to their owner. */
int folder_make(int parent, const char *path);

/* Returns a plain descriptor, or -1 with errno set, also if the name is a link. */
int folder_open_nofollow(int parent, const char *name);

/* Deletes what it can of a file, or of a folder and four levels in it. It follows no link, and
 * leaves the text of an earlier failure. */
void folder_remove(int parent, const char *name);

/* The bytes that its disk can still take. */
uint64_t folder_space(int folder);
