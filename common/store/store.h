/* A folder of packs and snapshots; formats.md gives its format, and store.md its rules. Knows no
 * CUDA. Functions return 0 or a failure (common/base/failure.h). Destructors accept NULL. */
#pragma once

#include "common/base/chunk.h"

#define DISK_FULL_REMEDY "; free some with `snapctl forget` and `prune`, or use another store"

#define SNAPSHOT_ID_SIZE 17 /* 16 hex digits and a NUL */
#define SNAPSHOT_TAG_SIZE 256
#define SEAL_SIZE 65 /* a SHA-256 in hex, and a NUL */

enum snapshot_kind {
    SNAPSHOT_GPU = 1,
    SNAPSHOT_PROCESS = 2,
};

/* All that can be known of a snapshot without opening a pack. The log of a partial one has only
 * contexts, pools, and the memory that the library backs. */
struct snapshot_info {
    char id[SNAPSHOT_ID_SIZE]; /* set by the store */
    uint64_t created_ns;       /* set by the store */
    uint64_t stored_bytes;     /* set by the store: all that it grew by */
    enum snapshot_kind kind;
    bool for_suspend; /* the process's next suspend replaces it */
    uint32_t pid;
    uint32_t driver_version;
    uint64_t device_bytes;
    uint64_t changed_bytes;
    char tag[SNAPSHOT_TAG_SIZE];
    char command[512];
    char device_name[128];
    char reasons[1024];    /* why the log cannot be replayed, one a line; empty if it can */
    struct blob log;       /* of a `process` snapshot: that of its first GPU process */
    struct blob metadata;  /* of a `process` snapshot: describes all the rest */
    bool for_dump;         /* a part of a dump under way: never listed, found only by its full id */
    bool partial;          /* the driver kept some device memory, so it serves only to resume */
    char engine[16];       /* that freed the GPU, if one did */
    uint32_t capability;   /* 90 for compute capability 9.0 */
    uint64_t needed_bytes; /* free GPU memory that a restore takes, contexts included */
    char driver_release[32]; /* such as "580.178.04"; empty if it is unknown */
};

enum store_access {
    STORE_READ,  /* works on a read-only store; one that does not exist is empty */
    STORE_WRITE, /* creates it, private to its owner, if need be */
};

struct store;

/* Refuses a store that others can write, or of a newer format. */
int store_open(const char *path, enum store_access access, struct store **ret_store);

/* The same for a folder that is open already. `path` then only names it in messages. */
int store_open_folder(int folder, const char *path, enum store_access access,
                      struct store **ret_store);
void store_close(struct store *store);

/* Has store_open() reach one store by another way, as a caller does the one that an agent keeps. */
void store_set_alias(const char *path, const char *real_path);
const char *store_real_path(const char *path);

/* Whether all its folders are this user's. */
bool store_is_owned_by(const struct store *store, uint32_t uid);

static inline void store_close_pointed(struct store **store) {
    store_close(*store);
}

/* For qsort(): by age, oldest first. It takes anything that starts with a snapshot_info. */
int snapshot_compare_age(const void *left, const void *right);

/* Oldest first, in an array that the caller frees. The ids of unreadable snapshots go to
 * `on_damage`, which may be NULL, with failure_text() set. */
int store_list(struct store *store, void (*on_damage)(const char *id, void *context), void *context,
               struct snapshot_info **ret_infos, size_t *ret_count);

/* Finds a snapshot by id, by a tag or a name in its normal form, by "latest", or by a unique prefix
 * of its id that is too long to be taken for a tag. One that is unreadable answers only to its id
 * or a prefix. */
int store_find(struct store *store, const char *name, struct snapshot_info *ret_info);

/* Unlists a snapshot, named or not. Refuses one that is pinned; one that is already gone is a
 * success. */
int store_forget(struct store *store, const char *id);

/* Forgets what interrupted dumps and ended sleepers have left, unless it is pinned. Returns how
 * many snapshots that was. */
int store_forget_strays(struct store *store);

/* Forgets those, and deletes what killed writers left and the packs that no snapshot refers to. An
 * unreadable snapshot may refer to any that is older. Never waits: while a writer is at work, it
 * keeps every pack and returns 0. A crowded store that has forgotten nothing since gets a gc at
 * most once a minute. */
int store_gc(struct store *store);

struct gc_options {
    uint64_t deadline_ns;   /* for the wait on writers, on the monotonic clock */
    bool (*gives_up)(void); /* asked during that wait; or NULL */
    uint64_t freed_bytes;   /* the rest is what came of it */
    bool met_writer;
    int failure; /* to delete a file */
};

/* The same, but waits for its turn, and meanwhile asks new writers to give way. */
int store_gc_with(struct store *store, struct gc_options *gc_options);

/* Call this before making a writer, unless another writer waits for that one. It lets a waiting gc
 * go first, but spends at most a few seconds on that, and half of the time that is left. */
void store_give_way(const struct store *store, bool is_urgent, uint64_t deadline_ns);

/* A forked child calls this, to drop every lock, pin and pack that it inherited. It is
 * async-signal-safe. The child must not use or close the stores and snapshots of its parent. */
void store_drop_inherited(void);

/* Call this once, or that misses what another thread opens or closes during the fork. */
void store_watch_forks(void);
