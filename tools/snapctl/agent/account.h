/* What the agent keeps for one owner: a folder that only root can enter, with a store in it that
 * anyone can read who is given a descriptor of it. */
#pragma once

#include "common/store/store.h"
#include "tools/snapctl/agent/owner.h"
#include "tools/snapctl/agent/settings.h"

#define ACCOUNT_WORKERS_MAX 16

struct account {
    const struct agent_settings *settings;
    char owner[OWNER_NAME_SIZE];
    char *folder, *store;
};

/* Fills in the paths, and makes what is missing. Gives OUTCOME_RETRY if the owner has all its
 * workers. This process and its forks count as one until they have exited. */
int account_open(struct account *account);

/* Refuses if the whole folder, with what dumps under way have there, is over a few quotas. */
int account_check_folder(const struct account *account);

/* Also refuses if the store is over the quota. */
int account_check_quota(const struct account *account);

/* Deletes what only forgotten dumps had. */
void account_free_space(struct store *store);

/* Lets the owner read what root's own snapctl has put in the store. */
void account_share_store(const struct account *account);
