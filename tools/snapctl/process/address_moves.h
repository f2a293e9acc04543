/* The moves of common/protocol/address_move.h. A copy still remembers the addresses of its
 * original, so a dump of it keeps its moves, as the metadata's "address_moves".
 *
 * A move has the socket's "type", "from" and "to". Those two are each a host in IPv6 form, a port
 * and a path. With no port and no path, the host's own address moved. */
#pragma once

#include "tools/snapctl/process/listener_record.h"

/* Reads the process's, which has none unless it is part of a copy. Free them whatever the result.
 */
int address_moves_dump(pid_t pid, struct address_moves *moves, json_t *metadata);

void address_moves_free(struct address_moves *moves);

/* The move that led to the listener, or NULL. */
const struct address_move *address_moves_find(const struct address_moves *moves,
                                              const struct listener *listener);

/* Gives the metadata's, likewise to be freed. */
int address_moves_read(const json_t *metadata, struct address_moves *moves);

/* Refuses if a copy could not have its folder here. */
int address_moves_check(void);

/* Moves the image's sockets to where the listeners say, and gives the copy its folder, with those
 * moves and the earlier ones. The calling thread is in the copy's mount namespace. */
int address_moves_restore(const struct address_moves *earlier, struct listeners *listeners,
                          int image_folder);
