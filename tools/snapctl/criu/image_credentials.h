/* Fits an image to a user who is not root. */
#pragma once

#include "tools/snapctl/criu/confinement.h"

/* Withholds what would give a user a hold on a copy that is still privileged, so CRIU needs its
 * plugin: see plugin/finish_copy.c. For root, `whose` is NULL, and the plugin also learns the
 * image's users, `steps`, and the array of paths `roots_sockets`: see plugin/user_calls.c.
 *
 * Gives every thread a caller's user and groups, no capabilities, and no_new_privs, whatever the
 * image says. Adds the caller's seccomp filters to its own. Refuses one that has another label. */
int image_fit_to_user(int folder, const struct caller *whose, struct root_steps steps,
                      const json_t *roots_sockets);

/* CRIU learns a thread's credentials from code that runs in the program's memory, which its user
 * can write. This refuses an image of a frozen process unless they are what the kernel says. */
int image_check_credentials(int folder, pid_t pid);
