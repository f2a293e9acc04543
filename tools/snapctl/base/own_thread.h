/* For work that changes a thread's namespaces, which then end with the thread. */
#pragma once

/* Waits for the work, and returns its result. */
int run_on_own_thread(int (*work)(void *context), void *context);
