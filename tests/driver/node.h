/* A descriptor and a mapping that CRIU cannot dump, which stand for those of /dev/nvidiactl. */
#pragma once

void node_open(void);
void node_close(void);

/* On a socket that is named for the process, and that a checkpoint leaves open. */
void node_listen(void);
