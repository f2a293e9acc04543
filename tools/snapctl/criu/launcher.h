/* The step before a confined CRIU. It sets what that must have from its start. */
#pragma once

#define LAUNCHER_NAME "snapctl (starting CRIU)"

/* Becomes the command in the rest of argv, or returns an exit code. */
int launcher_main(char **argv);
