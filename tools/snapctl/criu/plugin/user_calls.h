#pragma once

/* Does what user_calls.c describes, if the image is of a user's program. Gives 0 or -1. */
int user_calls_start(void);
