/* --launch-job. */
#pragma once

/* Becomes the command, and returns only if that fails. */
int launch_job(char **command);
