/* --launch-job. */
#pragma once

/* Becomes the command, and returns only if that fails. */
int job_launch(char **command);
