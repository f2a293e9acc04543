/* The addresses that a tree's sockets are bound to: the metadata's "addresses". CRIU would take a
 * Unix socket's path from whoever has it, and lets two copies share a TCP port.
 *
 * A request is a --port: OLD=NEW. Both are ports, or absolute paths, or abstract names with '@' in
 * front. NEW may be 0, for any that is free. */
#pragma once

#include "tools/snapctl/base/causes.h"
#include "tools/snapctl/process/listener_record.h"
#include "tools/snapctl/process/tree.h"

/* A request that no user can make: public listeners move too if they are taken, and one that gets a
 * free port takes only this host's connections there, since no firewall knows of that port. */
#define LISTENERS_BEHIND_PROXY "*"

/* `ready_port` is that on which the tree was found to serve, or 0. */
int listeners_dump(const struct tree *tree, uint16_t ready_port, json_t *metadata);

/* Refuses one that is malformed. */
int listeners_check_request(const char *request);

/* Reads them, and notes where the requests want them. Free them whatever the result. */
int listeners_prepare(const json_t *metadata, const char *const *requests, size_t request_count,
                      struct listeners *listeners);

/* Names each that is in use and may not move, or that this host cannot have. */
void listeners_check(const json_t *metadata, const char *const *requests, size_t request_count,
                     struct causes *causes);

/* Moves those that were asked for, the private ones that are taken, and those on the old host's own
 * addresses. Frees the ports that closed connections hold, makes the folders of paths, and brings
 * up the loopback interface of a fresh network namespace, without which CRIU does not start. The
 * calling thread is in the copy's mount namespace. */
int listeners_restore(const json_t *metadata, struct listeners *listeners, int image_folder);

/* Tells the copy of those moves, before it runs. */
int listeners_finish(struct listeners *listeners, pid_t root);
