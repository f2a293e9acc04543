/* The file locks that a tree holds: the metadata's "locks". CRIU takes them again by itself. The
 * keys are the names of the fields of struct lock, with the user's from as_user.h. */
#pragma once

#include "tools/snapctl/base/causes.h"
#include "tools/snapctl/process/tree.h"

struct lock {
    char *path;
    int whole;              /* by flock(), which does not see the other kinds */
    int exclusive;          /* a write lock */
    uint64_t start, length; /* 0 reaches to the end */
    const json_t *owner;    /* for as_user.h */
};

/* Start from {0}. */
struct locks {
    struct lock *items;
    size_t count;
};

void locks_dump(const struct tree *tree, json_t *metadata);

/* Free them whatever the result. They last no longer than the metadata. */
int locks_read(const json_t *metadata, struct locks *locks);
void locks_free(struct locks *locks);

/* The strongest of those on the file, or NULL. */
const struct lock *locks_find(const struct locks *locks, const char *path);

/* Names each that another process has taken. */
void locks_check(const struct locks *locks, struct causes *causes);

/* Refuses for the lock on this file. */
int lock_refuse(const char *path);
