/* A made-up /proc and /sys that last for one test. */
#pragma once

extern char made_up_root[];

void made_up_open(void);
void made_up_remove(void);

/* Writes a file, and makes the folders on the way to it. */
void made_up_put(const char *name, const char *text);
