/* Whether this host could restore a `process` snapshot. Nothing is changed, and free GPU memory is
 * left out, since that varies from moment to moment. */
#pragma once

#include "common/store/reader.h"

/* Needs gpus_prepare(). `device` is --device, or NULL. Warns of a caveat if asked to. */
int compatibility_check(struct snapshot *snapshot, const char *device, bool warns);

/* The same for the driver and the GPU alone, which takes no pack, and for either kind. */
int compatibility_check_description(const struct snapshot_info *info);

/* Refuses if a host with this driver release could not. */
int compatibility_check_release(const struct snapshot_info *info, const char *release);
