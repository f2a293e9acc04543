/* SQLite knows a database by its device and inode numbers, which differ on another host or in a new
 * container. It would then refuse to write, or take a later connection for one to another file, and
 * delete the log from under the first. So in a copy it goes on seeing the old numbers. */
#pragma once

#include <link.h>
#include <signal.h>
#include <stdbool.h>

/* Takes one of common/protocol/identity_swap.h, in its handler. */
void sqlite_on_signal(const siginfo_t *info);

/* Whether the library is SQLite, and a database has moved. A signal handler may ask. */
bool sqlite_needs_old_identities(const struct dl_phdr_info *library);

/* Does nothing unless it needs them. It takes one of SQLite's locks. */
void sqlite_give_old_identities(const struct dl_phdr_info *library);
