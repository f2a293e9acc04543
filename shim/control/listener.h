/* The socket on which snapctl finds this process. One thread accepts on it. */
#pragma once

int listener_open(void);

/* Returns the next client's socket, or -1. Waits while the listener is given up. */
int listener_accept(void);

/* Returns its descriptor, or -1, once the accepting thread has let go of it. */
int listener_give_up(void);

/* With -1, listens anew, under the process's present identity. */
void listener_take_back(int fd);

void listener_close_in_child(void);
