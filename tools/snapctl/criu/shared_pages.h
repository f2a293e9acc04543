/* Anonymous shared memory and memfds, where pinned memory lies. CRIU would read them back from its
 * folder on one thread. So it is given them empty, and they are filled here, through a mapping in
 * the copy that the dump has noted. */
#pragma once

#include <jansson.h>
#include <sys/types.h>

#include "common/store/reader.h"

/* Adds a mapping to an object of them. `pid` is as the process knows itself. */
void shared_pages_note(json_t *mappings, uint64_t inode, pid_t pid, uint64_t address);

/* Gives an item of the image's "memories" its mapping, if there is one. */
void shared_pages_link(json_t *memory, const json_t *mappings);
bool shared_pages_are_linked(const json_t *memory);

/* Fills those that the process maps. Its mappings must be in place, and it must not have run. */
int shared_pages_fill(struct snapshot *snapshot, const json_t *memories, pid_t pid, pid_t host_pid);
