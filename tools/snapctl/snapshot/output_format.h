/* The parts of output that several commands share. */
#pragma once

#include <jansson.h>

#include "tools/snapctl/snapshot/open.h"

const char *describe_kind(enum snapshot_kind kind);

json_t *describe_snapshot_json(const struct snapshot_info *info);
json_t *describe_block_json(const struct block *block);

/* Every type has a key, such as "library_module". */
json_t *describe_objects_json(const uint64_t counts[RECORD_TYPE_END]);

/* Such as "1 context, 2 streams", wrapped into lines, for the caller to free. */
char *describe_objects(const uint64_t counts[RECORD_TYPE_END]);
