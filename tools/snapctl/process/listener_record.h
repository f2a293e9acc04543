/* A socket that is bound to an address, as the metadata's "addresses" has it.
 *
 * Each has its "type". One on a port has "host", "port", "only_v6" and "shares_port", and perhaps
 * "interface", "device" and "peer". One on a path has "path" and "padding", with the user and its
 * folder's "permissions" or "mode". "use" names an enum listener_use, and is "public" if absent. A
 * "fixed" one moves only when asked. "first_port" is what a moved port was before any restore. */
#pragma once

#include <jansson.h>

#include "common/protocol/address_move.h"

/* Who uses it, from the most public on. The numbers are in a copy's moves, so they never change. */
enum listener_use {
    USE_READY,    /* `dump --when-ready` waited on it */
    USE_PUBLIC,   /* outsiders do, or may */
    USE_UNKNOWN,  /* no one was connected, and the program seems to have made its address up */
    USE_INTERNAL, /* only the tree was connected, but someone chose its address */
    USE_PRIVATE,
};

/* A port, or else a Unix socket's path. In an abstract one, '@' stands for the leading NUL. */
struct listener {
    char *name;            /* the port's number or the path, which several may have */
    const char *host;      /* NULL for a path */
    const char *interface; /* which had that address, if it is the host's own */
    const char *device;    /* of SO_BINDTODEVICE */
    const char *peer;      /* of a UDP socket that is connected */
    int type, family, only_v6, shares_port;
    int padding;  /* the NULs that end an abstract name, as they do NCCL's */
    json_t *json; /* for permissions.h, it is about the path's folder */
    enum listener_use use;
    int is_fixed;    /* the tree has a process that would not follow a move */
    bool is_private; /* so a restore moves it if it is taken */
    bool is_behind_proxy;

    struct endpoint from, to; /* where it was bound, and where a copy's will be */
    char *new_path;           /* the latter; NULL if it stays */
    enum {
        PLACE_SAME,
        PLACE_ASKED, /* which may be the same too */
        PLACE_ANY,   /* until one is picked */
        PLACE_PICKED,
    } place;
    int reservation; /* a socket that holds the port that was picked, or -1 */
};

/* Start from {0}. The metadata must outlive it. */
struct listeners {
    struct listener *items;
    size_t count;
    bool have_moved; /* in this restore, or in an earlier one */
};

static inline struct listener *listeners_end(const struct listeners *listeners) {
    return listeners->items + listeners->count;
}

/* Whether it has a name that it can be reached by, unlike a raw socket or one with no port. */
static inline bool listener_is_named(const struct listener *listener) {
    return !listener->host || (listener->from.port && listener->type != SOCK_RAW);
}

int listeners_read(const json_t *metadata, struct listeners *listeners);
void listeners_free(struct listeners *listeners);

const char *listener_use_name(enum listener_use use);

/* Where a copy's is bound. Returns the address's size. */
socklen_t listener_new_address(const struct listener *listener,
                               struct sockaddr_storage *ret_address);
