/* The signal that asks for a snapshot, a suspend or a dump. */
#pragma once

#include <stdbool.h>

/* Takes the signal, ahead of any handler that the program has or will have. */
void trigger_install(void);

/* Notes that the process has GPU state, and starts the thread that takes snapshots. */
int trigger_start(void);

bool trigger_has_gpu_state(void);
void trigger_stop_in_child(void);
