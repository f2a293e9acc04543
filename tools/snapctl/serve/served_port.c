#include "tools/snapctl/serve/served_port.h"

#include <poll.h>

#include "tools/snapctl/base/output.h"
#include "tools/snapctl/process/listeners.h"
#include "tools/snapctl/process/socket_owner.h"
#include "tools/snapctl/process/wait_until_ready.h"

#define PAUSE_MS 20
#define OUTLAST_MS 250

/* A port may be in use on several hosts. IPv4 comes first, since a container may lack ::1. */
static const struct listener_address *find_named(const struct listener_addresses *listeners,
                                                 const char *name) {
    const struct listener_address *found = NULL, *end = listeners->items + listeners->count;
    for (const struct listener_address *it = listeners->items; it < end; it++)
        if (it->type == SOCK_STREAM && strcmp(it->name, name) == 0 &&
            (!found || found->storage.ss_family == AF_INET6))
            found = it;
    return found;
}

/* In a dump of a copy, the port that the program asked for has another number. */
static struct short_text name_of_port(const json_t *metadata, unsigned port) {
    size_t i;
    const json_t *record;
    json_array_foreach(json_object_get(metadata, "addresses"), i, record) {
        const char *name = json_string_value(json_object_get(record, "port"));
        if (name && json_number(record, "first_port") == port)
            return short_text("%s", name);
    }
    return number_text(port);
}

int served_port_choose(const json_t *metadata, const struct model_options *options,
                       struct served_port *ret_port) {
    AUTO_LISTENER_ADDRESSES struct listener_addresses listeners = {0};
    const struct listener_address *served = NULL;
    *ret_port = (struct served_port){.requests = {LISTENERS_BEHIND_PROXY, ret_port->move}};
    TRY(listener_addresses_read(metadata, &listeners));
    if (options->to.count)
        served =
            find_named(&listeners, name_of_port(metadata, address_port(options->to.items)).text);
    else
        TRY(listener_addresses_find_served(&listeners, &served));
    if (!served) /* or the clients would be passed to a stranger */
        return addresses_check_free(&options->to);
    COPY_TEXT(ret_port->name, served->name);
    (void)snprintf(ret_port->move, sizeof ret_port->move, "%s=0", served->name);
    return 0;
}

void served_port_find(const struct served_port *port, const struct listener_addresses *listeners,
                      const struct model_options *options, struct addresses *ret_addresses) {
    const struct listener_address *served = *port->name ? find_named(listeners, port->name) : NULL;
    *ret_addresses =
        served ? (struct addresses){{{served->storage, served->size}}, 1} : options->to;
}

static bool is_readable(int fd, int within_ms) {
    return poll(&(struct pollfd){fd, POLLIN, 0}, 1, within_ms) > 0;
}

/* The kernel completes a connection whatever the program does. That has accepted it if it hangs up
 * in turn, or holds the other end. */
static bool takes_connection(const struct copy *copy, const struct address *address,
                             uint64_t deadline_ns) {
    AUTO_CLOSE int fd = socket(address->storage.ss_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    (void)setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &(struct timeval){1, 0}, sizeof(struct timeval));
    if (connect(fd, (const struct sockaddr *)&address->storage, address->size) < 0)
        return false;
    (void)shutdown(fd, SHUT_WR);
    while (!is_readable(fd, PAUSE_MS))
        if (monotonic_ns() > deadline_ns || socket_find_peer(copy->pid, fd).own)
            return monotonic_ns() <= deadline_ns;
    return recv(fd, &(char){0}, 1, 0) >= 0;
}

static int check_lives(const struct copy *copy, int for_ms) {
    return is_readable(copy->init.socket, for_ms)
               ? fail(OUTCOME_FAILED, "its copy ended as soon as it ran")
               : 0;
}

static int await_answer(const struct copy *copy, const struct address *address,
                        const struct model_options *options) {
    const char *url = options->ready_url ?: "", *rest = strstr(url, "://");
    const char *path = strpbrk(rest ? rest + strlen("://") : url, "/?");
    if (!path || !address_port(address) || text_starts_with(url, "tcp:"))
        return 0;
    AUTO_FREE char *moved = text_format("%s%s", endpoint_text(address).text, path);
    return ready_await(moved, copy->pid, options->timeout_ns / NS_PER_MS) < 0 ? -OUTCOME_FAILED : 0;
}

int served_port_try(const struct copy *copy, const struct addresses *addresses,
                    const struct model_options *options) {
    uint64_t deadline_ns = monotonic_ns() + options->timeout_ns;
    size_t at = 0;
    for (; !takes_connection(copy, &addresses->items[at], deadline_ns);
         at = (at + 1) % addresses->count) {
        TRY(check_lives(copy, PAUSE_MS));
        if (monotonic_ns() > deadline_ns)
            return fail(OUTCOME_FAILED, "its copy takes no connection at %s",
                        endpoint_text(addresses->items).text);
    }
    TRY(await_answer(copy, &addresses->items[at], options));
    return check_lives(copy, OUTLAST_MS);
}
