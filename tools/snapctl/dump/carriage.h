/* What CRIU cannot carry. */
#pragma once

#include "tools/snapctl/dump/tree.h"

/* Refuses, with the process, the descriptor or mapping, and a remedy. `unparked` is the job whose
 * members still hold the driver's devices, or NULL. */
int carriage_check(const struct tree *tree, const struct job *unparked);
