/* Fits the credentials in an image to an agent's caller. */
#pragma once

#include "tools/snapctl/base/caller.h"

/* Gives every thread the caller's user and groups, no capabilities, and no_new_privs, whatever the
 * image says. Adds the caller's seccomp filters to its own. Refuses one that has another label. */
int image_give_credentials(int folder, const struct caller *whose);
