#pragma once

#include "tools/snapctl/criu/confinement.h"

/* All zeros unless CRIU is confined. */
extern struct confinement confinement;

/* Does what confinement.h describes, if snapctl has asked for it. Gives 0 or -1. */
int confine(void);

/* Keeps the present /proc, in which the next opens a thread's file. */
void proc_keep(void);
int proc_open(pid_t thread, const char *name);

/* The line of the thread's status in /proc that starts so, or NULL. The caller frees it. */
char *status_line(pid_t thread, const char *start);
