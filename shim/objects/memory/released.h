/* VMM memory that the program has released, and another process still holds. It goes on being
 * saved, and a thread frees it when the last holder has let go. */
#pragma once

#include "shim/objects/object.h"

/* False if no one holds it. Otherwise the caller gives it a retain, which a sweep releases. */
bool released_keep(struct object *physical);

void released_sweep(void);
