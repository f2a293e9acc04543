/* A `process` snapshot's metadata: a JSON object, stored as a blob, that describes all but its
 * first log. Each section belongs to one module of process/, and "image" to criu/image_store.h.
 *
 * Keys never change their meaning, and older dumps lack the newer ones. Beside the sections, it
 * has:
 * - "version": 1.
 * - "pid", "pid_namespace": the root's pid as it knew itself, and the inode of that namespace.
 * - "has_other_users": whether any process was not root's.
 * - "bound_by_root", "needs_sticky": what root may do for them; see criu/confinement.h.
 * - "holds_progress": whether it dumps on a signal.
 *
 * A blob is {"blob": HEX, "size": N}, and a path that is not UTF-8 is {"hex": HEX}. */
#pragma once

#include <jansson.h>

#include "common/store/writer.h"

/* Every blob in it is written this way, so that `verify` finds it wherever it is. */
json_t *blob_json(const struct blob *blob);
int blob_from_json(const json_t *json, struct blob *ret_blob);

/* Visits those at any depth, until `visit` fails. */
int blobs_each(json_t *json, int (*visit)(void *context, const struct blob *blob), void *context);

/* Bytes in hex. The second tells whether it is just `size` of them. */
json_t *hex_json(const void *bytes, size_t size);
bool hex_from_json(const json_t *json, void *ret_bytes, size_t size);

/* Paths need not be UTF-8, and JSON must be. The caller frees the result; NULL if it is no path. */
json_t *path_json(const char *path);
char *path_from_json(const json_t *json);

/* json_unpack() of the record of `what`, such as "a file". If that fails, the snapshot is damaged.
 * "I" fills any 64-bit integer, and "b" an int. */
int metadata_unpack(const json_t *json, const char *what, const char *format, ...);

/* An agent's caller can store a chunk of its own under the XXH3 of another. So whatever steers
 * root in a restore has a SHA-256, its seal: the image's files have theirs in the metadata, and
 * that has its own in the snapshot's file. What root has dumped has none, and passes. */
json_t *seal_json(const void *bytes, size_t size);
int seal_check(const char *seal, const void *bytes, size_t size);

/* Adds the version. */
int metadata_save(struct store_writer *writer, json_t *metadata, struct blob *ret_blob);

/* Refuses a `gpu` snapshot, and a newer version. */
int metadata_load(struct snapshot *snapshot, json_t **ret_metadata);

/* The newest `process` snapshot that the tag or name covers, or of all if that is NULL. */
int metadata_find_newest(struct store *store, const char *tag, struct snapshot_info *ret_info);

/* The same for a tag or "latest", whose newest snapshot may be only of the GPU. */
int metadata_find_named(const char *store_path, const char *name, struct snapshot_info *ret_info);

/* Fills an empty file with a blob, verified. */
int blob_write_out(struct snapshot *snapshot, const struct blob *blob, int fd);
