/* Puts a snapshot's device memory back under a running program. There is no way back once the first
 * byte is written, so everything is read and checked before that. */
#pragma once

#include "shim/engine/operation_task.h"

/* The process is lost if it fails after it has begun to change device memory. */
int roll_back(struct task *task);
