/* The plugin's part of criu/confinement.h. */
#pragma once

#include <stdbool.h>

/* Does nothing unless an agent has started CRIU. Returns 0 or -1. */
int confine(bool *ret_restores);
