/* When a copy of a model comes: for the first client, for a crowd, for a rollout, or for work of
 * its own. Call these in each turn of the model. The last two return when it next needs one. */
#pragma once

#include "tools/snapctl/serve/model.h"

/* Retires the copies that are of another version, or too many. */
void scaling_retire_surplus(struct model *model);

/* As replica_advance(), but resumes one that has work of its own. */
uint64_t scaling_advance_replica(struct model *model, struct replica *replica);

uint64_t scaling_advance(struct model *model);
