/* The driver's own checkpoint, which also closes its descriptors. While it lasts, every driver
 * call blocks. */
#pragma once

#include "common/protocol/protocol.h"

bool checkpoint_is_possible(void);

/* A failure changes nothing. Gives how much the process's memory grew by. */
int checkpoint_take(uint64_t *ret_bytes);

/* Does nothing unless there is one. Marks the process lost if the driver fails for good. */
int checkpoint_restore(const struct gpu_moves *moves);
