/* The contents of a snapshot file: tagged fields and a checksum. formats.md gives the bytes. */
#pragma once

#include "common/store/lineage.h"
#include "common/store/pack.h"

/* Start from {0}. */
struct manifest {
    struct snapshot_info info;
    bool durable;     /* its packs were on disk before it was listed */
    struct hash boot; /* the boot in which its packs were known to be whole */
    struct lineage lineage;
    bool transient;       /* it is of no use once its process has ended */
    uint64_t keep;        /* its process's GPUSNAP_KEEP, or 0 */
    char seal[SEAL_SIZE]; /* of the metadata, if an agent has dumped it */
    bool has_unknown_fields;
    struct pack_ref *packs;
    size_t pack_count;
};

#define AUTO_MANIFEST CLEANUP(manifest_free)

void manifest_free(struct manifest *manifest);

/* Names this boot of this host. */
struct hash current_boot(void);

/* Whether its packs can be taken for whole in this boot. */
static inline bool manifest_is_trusted(const struct manifest *manifest, struct hash boot) {
    return manifest->durable || hash_equal(manifest->boot, boot);
}

size_t manifest_size(const struct manifest *manifest);

/* Returns 0 or a negative errno. */
int manifest_write(const struct manifest *manifest, int fd);

/* OUTCOME_MISSING if there is no such snapshot, or `id` is not an id. */
int manifest_open(const struct store *store, const char *id, int flags, int *ret_fd);

/* Whether the file is still listed. */
bool manifest_is_listed(const struct store *store, const char *id);

/* Opens the file that is listed, and locks it: LOCK_SH pins it, and LOCK_EX, which is for taking it
 * away, is OUTCOME_REFUSED if it is pinned. *ret_fd starts as -1, and the caller closes it. */
int manifest_lock(const struct store *store, const char *id, int operation, int *ret_fd);

/* For a snapshot that cannot be read: it names no pack with a later pack_begun_ns() than this. */
uint64_t manifest_written_ns(const struct store *store, const char *id);

/* Whether it is a part of a dump that is over, or transient and its process has ended. */
bool manifest_is_stray(const struct store *store, const struct manifest *manifest);

int manifest_read(int fd, const char *id, struct manifest *manifest);

/* Calls `visit` for each snapshot, in no order. For one that is unreadable, `result` is the
 * failure, failure_text() is set, and the manifest is NULL. */
typedef int manifest_visitor(void *context, const char *id, int result,
                             const struct manifest *manifest);
int manifest_each(const struct store *store, manifest_visitor *visit, void *context);
