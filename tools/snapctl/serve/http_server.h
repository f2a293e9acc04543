/* Answers HTTP probes and scrapes, one to a connection, and never waits for a client. */
#pragma once

#include <jansson.h>

#include "tools/snapctl/serve/address.h"
#include "tools/snapctl/serve/event_loop.h"

#define PROBES_MAX 32 /* one more takes the place of the oldest */

struct probe {
    struct watch watch;
    uint64_t number;
    char start[32]; /* of the request */
    size_t start_length, line_length;
    char *answer; /* NULL until the request's head has ended */
    size_t sent_size;
};

/* Set the first three, and zero the rest. Both functions return a new reference. */
struct http_server {
    json_t *(*metrics)(void *context); /* as prometheus.h builds them, for /metrics */
    json_t *(*health)(void *context, bool *ret_is_well); /* for any other path */
    void *context;

    bool is_open;
    struct watch listener;
    struct probe probes[PROBES_MAX];
    uint64_t probe_count;
};

int http_server_open(struct http_server *server, const struct addresses *addresses);
void http_server_close(struct http_server *server);
