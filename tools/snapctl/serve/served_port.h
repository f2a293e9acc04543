/* Where a copy takes its clients. That is a free port of its own, so that no two collide. */
#pragma once

#include "tools/snapctl/process/restore.h"
#include "tools/snapctl/serve/model_options.h"

struct served_port {
    char name[SOCKET_PATH_BYTES]; /* in the dump; empty if the program is yet to listen there */
    char move[SOCKET_PATH_BYTES + 2];
    const char *requests[2]; /* for the restore; the second only if it has a name */
};

int served_port_choose(const json_t *metadata, const struct model_options *options,
                       struct served_port *ret_port);

/* Where that is in the copy. */
void served_port_find(const struct served_port *port, const struct listener_addresses *listeners,
                      const struct model_options *options, struct addresses *ret_addresses);

/* Waits until the copy takes connections, and answers the path of --when-ready if there is one. It
 * must also outlast that by a moment. */
int served_port_try(const struct copy *copy, const struct addresses *addresses,
                    const struct model_options *options);
