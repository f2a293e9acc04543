/* What a tree's mounts forbid: the metadata's "mounts". A copy has a mount namespace of its own,
 * which starts as snapctl's and is then restricted as the original's was.
 *
 * A mount has a "path", "attributes" as for mount_setattr, and whether it "masks" what is beneath.
 */
#pragma once

#include <jansson.h>
#include <sys/types.h>

void mounts_dump(pid_t root, json_t *metadata);

/* Fails if a record is damaged. */
int mounts_check(const json_t *metadata);

/* Moves the calling thread into a new mount namespace, which goes on seeing what the host mounts.
 * Gives a descriptor of that. */
int mounts_unshare(int *ret_namespace);

/* Restricts the calling thread's mounts, before anything is opened in them. */
int mounts_restore(const json_t *metadata);

/* The copy's /proc is new. Once CRIU is done, this gives it what the calling thread has mounted
 * within its own: masks, lxcfs, and the view of the driver that NVIDIA's container toolkit makes.
 * The calling thread may be left in the namespace. */
int mounts_copy_proc(int namespace);

/* Once CRIU is done, adds what would have been in its way: masks, noexec, /tmp and /proc. The
 * calling thread stays in the namespace. */
int mounts_finish(const json_t *metadata, int namespace);
