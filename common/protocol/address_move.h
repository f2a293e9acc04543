/* How snapctl tells a copy where its sockets are. A copy has a folder that only it sees, with an
 * array of moves in a file. A process reads that when it starts, and when it gets the signal of
 * thread_signal.h with this code. The first move that matches an address counts. */
#pragma once

#include <signal.h>
#include <string.h>
#include <sys/un.h>

#include "common/base/endpoint.h"

#define COPY_FOLDER "/dev/gpusnap" /* since /run may be read-only in a container */
#define ADDRESS_MOVES_FILE COPY_FOLDER "/moves"
#define ADDRESS_MOVE_CODE SI_ASYNCIO /* si_errno is then a number that differs between restores */
#define SOCKET_PATH_BYTES 256        /* one that was relative may be longer than sun_path */

/* Of a host's address, if it has no port and no path. Otherwise it is of one listener, which may
 * have stayed where it was. Both of its endpoints then have the host's new address, but one
 * on every address may have moved to loopback. */
struct address_move {
    struct endpoint from, to;
    int type; /* such as SOCK_STREAM */
    int use;  /* for snapctl's next dump */
    char from_path[SOCKET_PATH_BYTES], to_path[SOCKET_PATH_BYTES];
};

struct address_moves {
    struct address_move *items;
    size_t count;
};

/* Where the host's address has gone; the same if it has not moved. */
static inline struct in6_addr address_moves_host(const struct address_moves *moves,
                                                 struct in6_addr host) {
    for (const struct address_move *it = moves->items; it < moves->items + moves->count; it++)
        if (!*it->from_path && endpoints_are_equal(it->from, (struct endpoint){host, 0}))
            return it->to.host;
    return host;
}

/* The same for a port, on whichever host. */
static inline uint16_t address_moves_port(const struct address_moves *moves, int type,
                                          uint16_t port) {
    for (const struct address_move *it = moves->items; it < moves->items + moves->count; it++)
        if (it->from.port == port && it->type == type)
            return it->to.port;
    return port;
}

/* The same for a path, but NULL if it has not moved. */
static inline const char *address_moves_path(const struct address_moves *moves, const char *path) {
    for (const struct address_move *it = moves->items; it < moves->items + moves->count; it++)
        if (*path && strcmp(it->from_path, path) == 0)
            return strcmp(it->to_path, path) ? it->to_path : NULL;
    return NULL;
}

static inline bool address_move_changes(const struct address_move *move) {
    return !endpoints_are_equal(move->from, move->to) ||
           strcmp(move->from_path, move->to_path) != 0;
}

/* Spells the bytes of a sun_path as text. An abstract name gets '@' for its leading NUL, and loses
 * those that end it. Gives "" for one with a NUL in its middle. */
static inline void socket_path_text(const char *bytes, size_t size,
                                    char ret_text[SOCKET_PATH_BYTES]) {
    size = size < SOCKET_PATH_BYTES ? size : 0;
    bool is_abstract = size && !*bytes;
    while (size && !bytes[size - 1])
        size--;
    if (is_abstract && size && memchr(bytes + 1, 0, size - 1))
        size = 0;
    memcpy(ret_text, bytes, size);
    ret_text[size] = '\0';
    if (is_abstract && size)
        *ret_text = '@';
}

/* The reverse. Returns the address's size. */
static inline socklen_t socket_path_address(const char *text, struct sockaddr_un *ret_address) {
    size_t length = strnlen(text, sizeof ret_address->sun_path);
    *ret_address = (struct sockaddr_un){.sun_family = AF_UNIX};
    memcpy(ret_address->sun_path, text, length);
    if (*text == '@')
        *ret_address->sun_path = '\0';
    return (socklen_t)(sizeof(sa_family_t) + length);
}
