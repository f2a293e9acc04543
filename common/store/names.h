/* The names that `snapctl tag` gives: a file each in names/, replaced by rename. A name and a tag
 * of the same text are one thing, which stands for the snapshot that was given it last. */
#pragma once

#include "common/store/store.h"

#define NAMES_FOLDER "names"
#define NAME_SUFFIX ".name"

struct name {
    char text[SNAPSHOT_TAG_SIZE];    /* in a listing, empty if its file is damaged */
    char id[SNAPSHOT_ID_SIZE];       /* empty if the name is not set, and so is only a tag */
    char previous[SNAPSHOT_ID_SIZE]; /* what it stood for before that, or empty */
    uint64_t set_ns; /* later than any snapshot that was there; if damaged, its file's time */
    uint64_t number; /* of its file */
};

/* `text` is in a tag's normal form, here and below. A name that is not set is no failure. */
int name_read(const struct store *store, const char *text, struct name *ret_name);

/* Whether the name may stand for that snapshot. Of all that it covers, it stands for the newest. */
bool name_covers(const struct name *name, const struct snapshot_info *info);

/* Of a listing, the newest dump that it covers, or else the newest snapshot that no suspend wrote,
 * or NULL. */
const struct snapshot_info *name_choose(const struct name *name, const struct snapshot_info *infos,
                                        size_t count);

/* The failure for a name that is set, but covers no snapshot that can be read. */
int name_fail_lost(const struct store *store, const struct name *name);

/* Gives name->text to the snapshot name->id, durably, and fills in the rest. One that comes from a
 * remote has its set_ns already, and changes nothing if the store's own was set later. */
int name_set(struct store *store, struct name *name);

/* Also removes one that is damaged. It creates nothing, so it works on a full disk. */
int name_remove(const struct store *store, const char *text);

/* As it is stored. */
struct name_file {
    char magic[8];
    uint64_t id, previous, set_ns;
    char text[SNAPSHOT_TAG_SIZE];
    struct hash checksum;
};

struct name_file name_encode(const struct name *name);

/* Start from {0}. */
struct names {
    struct name *items; /* by text */
    size_t count, capacity;
};

#define AUTO_NAMES CLEANUP(names_free)

int names_read(const struct store *store, struct names *names);
void names_free(struct names *names);

/* What names make of a snapshot, in rising order. */
enum naming {
    NAMING_NONE,
    NAMING_FORMER, /* a name was last moved away from it, or a damaged one may be its own */
    NAMING_CURRENT,
};

enum naming naming_of(const struct names *names, const struct snapshot_info *info);

/* As store_forget(), but also refuses one whose naming is `kept` or more. */
int store_forget_unless(struct store *store, const struct snapshot_info *info, enum naming kept);
