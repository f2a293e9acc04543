/* A dump stores travelling files while the tree is frozen, and rereads those that the store has.
 * For a tree that is to run on, this gets that done beforehand, going by its last dump. */
#pragma once

#include <sys/types.h>

#include "common/store/writer.h"

/* Start from {0}, and free `blobs`. They are for store_writer_trust(). */
struct reread_files {
    char id[SNAPSHOT_ID_SIZE];
    struct blob *blobs;
    size_t count, capacity;
};

/* What it cannot do is left to the dump's writer. That shuns a pack in which this finds rot. */
void reread_files(struct store *store, pid_t root, struct reread_files *files);
