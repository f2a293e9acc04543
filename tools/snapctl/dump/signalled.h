/* snapctl as the library starts it: for a signalled dump, or for a call of the program's. See
 * common/control/errand.h. */
#pragma once

#include "common/control/errand.h"

/* Returns an exit code. */
int errand_main(int argc, char **argv);
