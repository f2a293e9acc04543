/* The kernel's list of the TCP sockets in a network namespace. */
#pragma once

#include "common/base/endpoint.h"
#include "common/base/util.h"

#define AUTO_TCP_TABLE CLEANUP(tcp_table_free)

struct tcp_socket {
    struct endpoint local, remote;
    int state;
    uint64_t unread; /* the peer's close counts as a byte; for a listener, connections */
    uint64_t inode;  /* 0 if no one holds it: it has been closed, or is yet to be accepted */
};

/* Start from {0}. */
struct tcp_table {
    struct tcp_socket *items;
    size_t count, capacity;
};

/* That of the process's namespace; empty if it cannot be read. */
struct tcp_table tcp_table_read(pid_t pid);
void tcp_table_free(struct tcp_table *table);

static inline const struct tcp_socket *tcp_table_end(const struct tcp_table *table) {
    return table->items + table->count;
}
