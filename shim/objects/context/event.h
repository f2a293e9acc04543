/* Events. A replayed one is new to the driver, which treats it as complete. The log keeps when it
 * did complete, so that elapsed times can span a suspend. */
#pragma once

#include "shim/objects/object.h"

/* Notes when each timed event of the current, idle context completed. */
int events_note_times(struct object *context);
