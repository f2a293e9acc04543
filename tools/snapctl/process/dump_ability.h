/* Whether a job that dumps on a signal will be able to, known long before the signal comes. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

/* Whether this value of GPUSNAP_ON_SIGNAL, which may be NULL, makes a program such a job. */
bool action_is_dump(const char *action);

/* By the environment that it started with, unless it has overwritten that. */
bool process_dumps_on_signal(pid_t pid);

/* Refuses, with the reason, if a program that this process starts could not dump itself into the
 * store. Makes the store. */
int dump_ability_check(const char *store);
