/* What `forget` and `prune` share: choosing snapshots, forgetting them, and saying so. */
#pragma once

#include "common/store/usage.h"
#include "tools/snapctl/cli/parse_arguments.h"

/* Start from {0}, and free it whatever the result. The chosen are `usage`'s dropped entries. */
struct prune {
    char path[PATH_MAX];
    struct store *store;
    struct usage usage;
    bool is_dry;
    uint64_t keep_last; /* 0 for all */
    uint64_t max_bytes;
};

#define AUTO_PRUNE CLEANUP(prune_free)

int prune_open(struct prune *prune, const struct arguments *arguments);
void prune_free(struct prune *prune);

/* Chooses by --keep-last and --max-size. */
int prune_choose(struct prune *prune);

/* Forgets the chosen, oldest first, unless this is a dry run. One that has meanwhile been pinned,
 * or named as much as `kept`, is no longer chosen, and then this returns 1, with failure_text()
 * set. */
int prune_forget(struct prune *prune, enum naming kept);

/* Prints a line for each of the chosen, or with --json nothing. Gives the start of the document. */
json_t *prune_report(const struct prune *prune);

/* Fails if what is left exceeds --max-size. */
int prune_check_size(const struct prune *prune);

/* Names each unreadable snapshot that stays, and the way to free what it keeps. */
void prune_warn_of_unreadable(const struct usage *usage);
