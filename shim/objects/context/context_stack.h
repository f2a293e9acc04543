/* A copy of each thread's stack of contexts. A replay makes created contexts anew, and only the
 * thread itself can put them back on its stack. */
#pragma once

#include <stdbool.h>

#include "common/gpu/driver.h"

void context_stack_pushed(CUcontext handle, CUcontext real);
void context_stack_popped(void);

/* The program's handle, or NULL. */
CUcontext context_stack_top(void);

/* Replaces the top in the copy alone, until the next refresh. Fails only for want of memory. */
bool context_stack_set_later(CUcontext handle);

/* Rebuilds the calling thread's stack in the driver if a replay has outdated it. */
void context_stack_refresh(void);

void context_stack_end_thread(void);
