/* Rebuilds a snapshot in a new process, with the addresses and handles that the old one had. */
#pragma once

/* `setting` is "ID:STORE". The process has only just called cuInit. */
int restore_into_new_process(const char *setting);
