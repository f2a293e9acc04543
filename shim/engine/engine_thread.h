/* Keeps operations from swelling the program's heap. malloc holds on to freed memory in an arena
 * for each thread, and changing its settings would change them for the program too. */
#pragma once

/* Runs work(context) on one lasting thread, and returns its result. The driver frees and allocates
 * a context's worth of host memory in each cycle, and this way reuses the same pages. One caller at
 * a time. */
int engine_thread_run(int (*work)(void *context), void *context);
