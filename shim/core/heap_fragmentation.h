/* A destroyed context leaves thousands of holes in the heap of the thread that made it. The
 * program's later allocations would scatter over them, and its own code run some percent slower. */
#pragma once

/* A context has been destroyed. Only the first counts: later ones are made on the engine's thread.
 */
void heap_holes_note(void);

/* On the main thread, after heap_holes_note(), takes what is free in glibc's main arena and keeps
 * it. */
void heap_holes_fill(void);
