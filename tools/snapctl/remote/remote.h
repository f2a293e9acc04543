/* A remote's files, and their way to and from it. Files are known by kind and number, so no name
 * that a remote makes up is ever used as a path. Others are ignored. An ID is 16 hex digits.
 *
 *   gpusnap-remote     The line "gpusnap remote, format 1". Empty or absent means format 1.
 *   packs/ID.chunks    Chunks as a store keeps them, side by side. pack_id_of() gives the id, but
 *                      a reader takes any.
 *   tables/ID.table    A row for each chunk that one push added. A push reads all the tables.
 *   maps/ID.map        A row for each chunk of snapshot ID. A pull reads only this.
 *   snapshots/ID.info  A store's snapshot file that names no packs, and is redacted.
 *   names/ID.name      A store's name file, sent after its snapshot.
 *   gpusnap-push-ID    In a folder, what an unfinished push has brought. It is kept for a week.
 *
 * chunk_table_format.h gives the rows, and push.h the order of writing. There are no locks, and
 * nothing deletes a pack. rclone runs a fixed number of times in a round, however many packs move.
 */
#pragma once

#include "common/store/store.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/remote/chunk_table_format.h"
#include "tools/snapctl/remote/rclone.h"
#include "tools/snapctl/remote/staging.h"

#define PACK_MD5_DIGITS 12 /* with which a pack's id ends */

enum remote_kind {
    REMOTE_MARKER,
    REMOTE_PACK,
    REMOTE_TABLE, /* the rows of the packs that one push added */
    REMOTE_MAP,   /* the rows that one snapshot needs */
    REMOTE_INFO,
    REMOTE_NAME,
    REMOTE_KIND_COUNT,
};

struct remote_file {
    enum remote_kind kind;
    uint64_t id, size;
    bool matches_id, is_damaged; /* what a push has found out about a pack */
};

/* Its path, there and in a staging folder. */
struct remote_name {
    char text[48];
};
struct remote_name remote_name(enum remote_kind kind, uint64_t id);

uint64_t remote_id_of(const struct snapshot_info *info);

/* Start from REMOTE_CLOSED, and do not move it. */
struct remote {
    struct remote_address address;
    struct rclone rclone;
    unsigned transfers;
    struct tmpdir staging;
    struct tmpdir incoming;    /* in a folder: where what is sent waits for remote_commit() */
    struct remote_file *files; /* as they were when it was last listed */
    size_t file_count;
    struct store *listed; /* lists and finds its snapshots, and has no packs */
    uint64_t sent_bytes, received_bytes;
    size_t moved_packs;
};

#define REMOTE_CLOSED ((struct remote){.staging = TMPDIR_INIT, .incoming = TMPDIR_INIT})
#define AUTO_REMOTE CLEANUP(remote_close)

/* Only reads the address. `rclone` names that program, or is NULL. */
int remote_prepare(struct remote *remote, const char *text, const char *rclone);

/* Lists it, and refuses a newer format. For a push, also fetches the tables and that snapshot's
 * map. Either pointer may be NULL. */
int remote_open(struct remote *remote, const char *store_path, const struct snapshot_info *pushed);

/* Undoes that, and leaves it prepared. */
void remote_hang_up(struct remote *remote);
void remote_close(struct remote *remote);

/* Lists its files again. What remote_find() has given is then void. */
int remote_list(struct remote *remote);

/* NULL if it was not there. */
struct remote_file *remote_find(const struct remote *remote, enum remote_kind kind, uint64_t id);

/* One run of rclone, however many files there are. A file that has gone is passed over, and
 * one that cannot be decrypted arrives damaged. */
int remote_fetch(struct remote *remote, const struct tmpdir *into, const struct remote_file *files,
                 size_t count, struct gauge gauge);

/* Sets `matches_id` for those of the packs whose MD5, if the storage has one, fits the id.
 */
int remote_compare_checksums(struct remote *remote, const struct remote_file *packs, size_t count);

/* Sends staged files, which are all packs or none, and compares what arrived with them. */
int remote_send(struct remote *remote, const struct remote_file *files, size_t count,
                struct gauge gauge);

/* Gives sent files their names in a folder, durably. Object storage has done both already. */
int remote_commit(const struct remote *remote, const struct remote_file *files, size_t count);

int remote_stage_marker(const struct remote *remote, struct remote_file *ret_file);

/* What `push` and `pull` print with --json. */
json_t *remote_report(const struct remote *remote, const struct snapshot_info *info,
                      uint64_t total_ns, json_t *phases);
