/* The records of the metadata's "files". The keys are the names of the fields of struct file, but
 * that `owner` is stored as "user", "group", "groups" and "permissions". */
#pragma once

#include "common/store/writer.h"
#include "tools/snapctl/process/file_digest.h"
#include "tools/snapctl/process/locks.h"

enum found {
    FOUND_NOTHING,
    FOUND_OTHER,
    FOUND_SAME,   /* or else as good, for the copy */
    FOUND_UNREAD, /* only its contents can tell */
};

/* How SQLite undoes a transaction in a file, if that is a database of its. */
enum journal_mode {
    JOURNAL_NONE,
    JOURNAL_ROLLBACK,
    JOURNAL_WAL,
};

/* One file, with all that the tree does with it. */
struct file {
    char *path, *link; /* the latter is a symbolic link's target */
    uint64_t size, modified_ns, device, inode;
    mode_t mode;
    json_t *owner; /* for as_user.h and permissions.h */
    int held, travels, deleted, writable, shared;
    int grows;                /* it is only written, and is opened again by its path */
    int watched;              /* by inotify, for which it need only be there */
    int temporary;            /* it is in a cache, or a folder for temporary files */
    int spare;                /* it travels only in case the original renames or deletes it */
    int journal;              /* an enum journal_mode */
    uint64_t commits;         /* as a database's header counts them */
    int fixed;                /* a database whose SQLite cannot be told that it has moved */
    struct identity identity; /* empty if it is shared */
    struct external_key key;  /* empty if CRIU opens it by itself */
    char digest[DIGEST_SIZE]; /* empty if it was not hashed */
    struct blob content;      /* if file_has_content() */

    /* The rest is not stored. A dump uses these, */
    char *source; /* in /proc */
    struct statx status;
    const struct process *process;
    bool is_open, is_mapped;
    bool is_only_named; /* by a user, with O_PATH, which takes no right to read it */
    bool external;      /* CRIU is not to open it by its path */
    /* and a restore these. */
    enum found found;
    uint64_t new_device, new_inode; /* of a database, as the copy sees it */
    bool of_database;               /* the database itself, or its journal */
};

/* Start from {0}. */
struct files {
    struct file *items;
    size_t count, capacity;
    struct locks locks;
};

static inline struct file *files_end(const struct files *files) {
    return files->items + files->count;
}

bool file_has_content(const struct file *file);
json_t *file_to_json(const struct file *file);

/* With their locks. Free them whatever the result. */
int files_read(const json_t *metadata, struct files *files);
void files_free(struct files *files);

/* Gives an empty file the contents and the time that it had. */
int file_fill(struct snapshot *snapshot, const struct file *file, int fd);
