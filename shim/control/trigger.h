/* The signal that asks for a snapshot. */
#pragma once

#include <stdbool.h>

/* Takes the signal, unless it is ours already. A handler that the program had goes on being run. */
void trigger_install(void);

/* Starts the thread that acts on it. Until then, the signal only logs a line. */
int trigger_start(void);

bool trigger_is_installed(void);
void trigger_stop_in_child(void);
