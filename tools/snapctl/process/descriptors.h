/* The descriptors that lead out of a tree: its standard streams, its logs, its connections to local
 * services, the library's own, and the GPU devices that a forked worker has inherited. A copy gets
 * new ones, each in a numbered slot. The metadata's "streams" describes the slots.
 *
 * Each has a "kind", whose keys descriptors.c lists. The image names the Nth as /proc/gpusnap/N. A
 * "lifeline" is the control socket of the member that it numbers. */
#pragma once

#include "tools/snapctl/base/causes.h"
#include "tools/snapctl/criu/rpc.h"
#include "tools/snapctl/process/gpu_state.h"
#include "tools/snapctl/process/tree.h"

/* Whether a copy gets a new descriptor for this one, and has no use for its file's contents. */
bool descriptors_replaces(const struct tree *tree, const struct job *job,
                          const struct file_ref *ref);

/* Whether it is an output, which a copy opens again by its path, and which may have grown. */
bool descriptors_reopens(const struct file_ref *ref);

/* Adds what CRIU must treat as external to the array. The tree is frozen. */
void descriptors_list_externals(const struct tree *tree, const struct job *job, json_t *externals);

/* Points them, and those of connections.h, at slots in the finished image. The tree is frozen. */
int descriptors_dump(const struct tree *tree, const struct job *job, struct store_writer *writer,
                     int image_folder, json_t *metadata);

/* Names each log that cannot be written here. Fails if a record is damaged. */
int descriptors_check(const json_t *metadata, struct causes *causes);

/* Where a copy's standard streams lead. */
struct streams {
    struct snapshot *snapshot;
    bool foreground, is_new_instance;
    char *output; /* set to the file that the copy's output goes to, if it does; free it */
    bool made_output;
};

/* Opens each slot, and gives it to the session. */
int descriptors_restore(const json_t *metadata, struct streams *streams, struct loader *loader,
                        struct rpc_session *session, int image_folder);
