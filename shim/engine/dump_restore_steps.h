/* A dumped process lets go of the store while CRIU takes its image. The original then opens its
 * snapshot again, or borrows snapctl's descriptors if that is gone. A copy never reads the store,
 * which need not be its user's: it has kept what the replay needs, and snapctl brings it its device
 * memory. */
#pragma once

#include "shim/engine/operation_task.h"

int dump_detach(struct task *task);
int dump_attach(struct task *task);
int dump_attach_or_lose(struct task *task); /* for the last chance */
int dump_copy_adopt(struct task *task);
int dump_copy_replay(struct task *task);
int dump_copy_take_memory(struct task *task);
int dump_copy_verify(struct task *task);
