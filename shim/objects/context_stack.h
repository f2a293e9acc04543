/* A copy of each thread's stack of contexts. A replay makes created contexts anew, and only the
 * thread itself can put them back on its stack. */
#pragma once

#include "common/gpu/driver.h"

void context_stack_pushed(CUcontext handle, CUcontext real);
void context_stack_popped(void);

/* Rebuilds the calling thread's stack in the driver if a replay has outdated it. */
void context_stack_refresh(void);

void context_stack_end_thread(void);
