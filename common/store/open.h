/* An open store, as the files of this folder see it. */
#pragma once

#include "common/store/files.h"
#include "common/store/store.h"

#define MARKER_NAME "gpusnap-store" /* holds the format's version, and carries the store's lock */

#define PACK_SUFFIX ".pack"
#define DEAD_SUFFIX ".dead" /* a pack that is being deleted */
#define SNAPSHOT_SUFFIX ".snapshot"
#define PART_SUFFIX ".part" /* a snapshot file that is being written */

/* A reader's descriptors are negative for folders that do not exist. */
struct store {
    char *path;
    enum store_access access;
    int root, packs, snapshots;
    size_t crowd_snapshots; /* with this many, it gets an index */
};

/* Opens a folder such as "/packs", which a writer makes. Refuses one that others can write. */
int store_open_subfolder(const struct store *store, const char *part, int *ret_fd);

/* Puts the marker, and the path that leads to the store, on disk. Returns 0 or a negative errno. */
int store_sync_path(const struct store *store);

/* The bytes that can still be written, or UINT64_MAX if the file system does not say. */
uint64_t store_space(const struct store *store);
