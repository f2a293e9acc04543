/* What `forget` and `prune` share: choosing snapshots, forgetting them, and saying so. */
#pragma once

#include "common/store/usage.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/cli/arguments.h"

/* Start from {0}, and free it whatever the result. The chosen are the ledger's dropped entries. */
struct cull {
    char path[PATH_MAX];
    struct store *store;
    struct ledger ledger;
    bool is_dry;
    uint64_t keep_last; /* 0 for all */
    uint64_t max_bytes;
};

#define AUTO_CULL CLEANUP(cull_free)

int cull_open(struct cull *cull, const struct arguments *arguments);
void cull_free(struct cull *cull);

/* Chooses by --keep-last and --max-size. */
int cull_choose(struct cull *cull);

/* Forgets the chosen, oldest first, unless this is a dry run. One that has been pinned meanwhile is
 * no longer chosen, and then this returns 1, with failure_text() set. */
int cull_forget(struct cull *cull);

/* Prints a line for each of the chosen, or with --json nothing. Gives the start of the document. */
json_t *cull_report(const struct cull *cull);

/* Fails if what is left exceeds --max-size. */
int cull_check_size(const struct cull *cull);

/* Fails, with the way out, if an unreadable snapshot keeps space from being freed. */
int cull_check_readable(const struct ledger *ledger);
