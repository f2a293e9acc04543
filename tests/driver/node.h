/* A descriptor and a mapping that CRIU cannot dump, which stand for those of /dev/nvidiactl. */
#pragma once

void node_open(void);
void node_close(void);
