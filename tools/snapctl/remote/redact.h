/* Keeps a program's arguments and environment out of the description that a remote gets. */
#pragma once

#include "common/store/reader.h"

/* The snapshot's description without them. Its command still tells its series from any other. */
struct snapshot_info redact_description(const struct snapshot *snapshot);

bool is_redacted(const struct snapshot_info *info);
