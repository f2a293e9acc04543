/* A TCP connection that has been closed keeps its port for a minute. Unless its listener had
 * SO_REUSEADDR, which NCCL's lack, that keeps a copy's listener from the port. */
#pragma once

#include "tools/snapctl/process/tcp_table.h"

/* Whether there are some in the way of a listener, and nothing else is. */
bool closed_connections_alone_hold(const struct tcp_table *table, struct endpoint listener);

/* Ends those that have nothing left to send. Their peers notice nothing. */
void closed_connections_clear(const struct tcp_table *table, struct endpoint listener);
