/* GPUSNAP_KEEP, for the dumps that snapctl writes on a process's behalf, and what they leave. */
#pragma once

#include <sys/types.h>

#include "common/store/lineage.h"
#include "common/store/reader.h"

/* For the dump of the tree under `root`, given that of its oldest member. */
struct lineage dump_lineage(pid_t root, struct lineage lineage);

/* The setting that the process started with, or else snapctl's own; 0 for all. Another user's
 * process has no say in what our store keeps. */
uint64_t dump_retention_setting(pid_t pid, const struct snapshot *part);

/* Drops what the new dump has outdated. The dump has succeeded, so trouble is only a warning. */
void dump_retention_apply(const char *store_path, const struct snapshot_info *fresh,
                          uint64_t count);

/* Frees what interrupted dumps of other users' processes have left in their own stores. */
void scratch_stores_gc(const char *store_path);
