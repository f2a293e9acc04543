/* Whether this host could restore a `process` snapshot. Nothing is changed, and free GPU memory is
 * left out, since that varies from moment to moment. */
#pragma once

#include "tools/snapctl/process/files.h"
#include "tools/snapctl/process/gpu_state.h"

/* Runs each resource's check, names every cause, and fills `files` for files_restore(). Needs
 * gpus_prepare(). The GPU's check is slow, so a restore passes `ret_loader`: that starts the
 * loader, whose thread runs it. */
int compatibility_check_resources(const struct loader_options *options, struct files *files,
                                  struct loader **ret_loader);

/* The same, for `list` and `doctor`. `device` is --device, or NULL. Warns of a caveat if asked. */
int compatibility_check(struct snapshot *snapshot, const char *device, bool warns);

/* The same for the driver and the GPU alone, which takes no pack, and for either kind. */
int compatibility_check_description(const struct snapshot_info *info);

/* Refuses if a host with this driver release could not. */
int compatibility_check_release(const struct snapshot_info *info, const char *release);
