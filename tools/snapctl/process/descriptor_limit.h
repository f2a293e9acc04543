/* The limit on descriptors that a restore needs: the metadata's "descriptor_limit". */
#pragma once

#include "tools/snapctl/process/tree.h"

/* Refuses if snapctl's own is too low. The files and the streams are in the metadata. */
int descriptor_limit_dump(const struct tree *tree, json_t *metadata);

int descriptor_limit_check(const json_t *metadata);
