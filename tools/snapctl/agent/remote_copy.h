/* An owner's part of the administrator's remote. Without a remote, these do nothing. */
#pragma once

#include "tools/snapctl/agent/account.h"

/* The second pushes the dumps that have come since the first, and then unlists those that retention
 * has dropped. The store must tell, since a container takes whoever dumps it along when it ends. */
json_t *remote_copy_list_store(const struct account *account);
int remote_copy_follow_store(const struct account *account, json_t *before);

/* Pulls the dump that the name means there, unless the store has it. It is no failure if there is
 * none. First it forgets those that were on the remote, and no longer are. */
int remote_copy_fetch(const struct account *account, const char *name);

/* Unlists it there, or the next fetch would bring it back. */
int remote_copy_forget(const struct account *account, const char *id);
