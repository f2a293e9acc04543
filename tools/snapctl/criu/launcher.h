/* The step between an agent's worker and CRIU. It sets what CRIU must have from its start. */
#pragma once

#define LAUNCHER_NAME "snapctl (starting CRIU)"

/* Becomes the command in the rest of argv, or returns an exit code. */
int launcher_main(char **argv);
