/* The kernel shows no one a Landlock ruleset, so neither a worker nor a copy can be given it. */
#pragma once

#include <sys/types.h>

/* Refuses a process that is under one. It must be stopped, by inject_seize(). */
int landlock_check(pid_t pid);
