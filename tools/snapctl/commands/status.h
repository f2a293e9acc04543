/* What `status` and `ps` share. */
#pragma once

#include <jansson.h>

#include "tools/snapctl/client/job.h"

/* The member's status, with what keeps it from being dumped beside its GPU state. */
json_t *status_json(struct member *member);
