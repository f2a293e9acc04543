/* A descriptor and a mapping that CRIU cannot dump, which stand for those of /dev/nvidiactl. */
#pragma once

struct node {
    int device;
    void *mapping;
};

void node_open(struct node *ret_node);
void node_close(struct node *node);

/* On a socket that is named for the process, and that a checkpoint leaves open. */
void node_listen(void);
