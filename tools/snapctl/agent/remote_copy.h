/* An owner's part of the administrator's remote. Without a remote, these do nothing. */
#pragma once

#include "tools/snapctl/agent/account.h"

int remote_copy_push(const struct account *account, const char *id);

/* Pulls the dump that the name means there, unless the store has it. It is no failure if there is
 * none. */
int remote_copy_fetch(const struct account *account, const char *name);

/* Unlists it there, or the next fetch would bring it back. */
int remote_copy_forget(const struct account *account, const char *id);
