/* A rank that stops by itself stalls those on other hosts, and a copy of it has lost them. Nothing
 * here reaches those hosts, so such a job is only ever snapshotted.
 *
 * A launcher's counts are proof. Otherwise it takes two signs, since a task may merely sit in a
 * step of several nodes, and a connection may be a client's. */
#pragma once

#include "shim/engine/preflight.h"

void multi_host_note_socket(int fd, struct preflight *preflight);
void multi_host_describe(struct preflight *preflight);
