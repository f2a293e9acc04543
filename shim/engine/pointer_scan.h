/* Finds addresses of globals that are kept in memory, and would be stale after a replay. */
#pragma once

#include "common/gpu/workspace.h"
#include "shim/core/blockers.h"
#include "shim/engine/globals.h"

/* In an array that the caller frees. */
int pointer_scan_prepare(const struct globals *globals, struct watch *ret_watch);

/* Adds a reason for each that it finds in globals and host memory. It needs no driver. */
void pointer_scan_host(const struct globals *globals, const struct watch *watch,
                       struct reasons *reasons);

/* Adds one for what the hashing has sighted in device memory. */
int pointer_scan_report(const struct globals *globals, const struct watch *watch,
                        struct reasons *reasons);
