#include "tools/snapctl/process/listener_record.h"

#include <netdb.h>

#include "tools/snapctl/base/output.h"
#include "tools/snapctl/snapshot/metadata.h"

static const char *const use_names[] = {"ready", "public", "unknown", "internal", "private"};

const char *listener_use_name(enum listener_use use) {
    return use_names[use];
}

static int port_from_json(const json_t *json, struct listener *listener) {
    const char *port;
    TRY(metadata_unpack(json, "a listener", "{ss ss sb s?b s?s s?s s?s}", "host", &listener->host,
                        "port", &port, "only_v6", &listener->only_v6, "shares_port",
                        &listener->shares_port, "interface", &listener->interface, "device",
                        &listener->device, "peer", &listener->peer));
    struct addrinfo *found, hints = {.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV};
    if (getaddrinfo(listener->host, port, &hints, &found))
        return fail(OUTCOME_DAMAGED, "the snapshot's metadata has a malformed address");
    listener->name = must(strdup(port));
    listener->family = found->ai_family;
    listener->from = listener->to = endpoint_of(found->ai_addr);
    freeaddrinfo(found);
    return 0;
}

static int listener_from_json(json_t *json, struct listener *listener) {
    *listener = (struct listener){.name = path_from_json(json_object_get(json, "path")),
                                  .type = SOCK_STREAM,
                                  .family = AF_UNIX,
                                  .json = json,
                                  .use = USE_PUBLIC,
                                  .reservation = -1};
    const char *use = "";
    TRY(metadata_unpack(json, "a listener", "{s?i s?i s?s s?b}", "type", &listener->type, "padding",
                        &listener->padding, "use", &use, "fixed", &listener->is_fixed));
    for (size_t i = 0; i < COUNT_OF(use_names); i++)
        if (strcmp(use, use_names[i]) == 0)
            listener->use = i;
    return listener->name ? 0 : port_from_json(json, listener);
}

/* A server may let the kernel choose its port. So one whose use is unknown counts as public if
 * nothing else is, and it is the only port or the only listener. */
static void find_private(struct listeners *listeners) {
    AUTO_JSON json_t *public = json_object(), *all = json_object(), *ports = json_object();
    for (const struct listener *it = listeners->items; it < listeners_end(listeners); it++) {
        if (!listener_is_named(it) || it->peer)
            continue;
        (void)json_object_set_nocheck(all, it->name, json_true());
        if (it->host)
            json_put(ports, it->name, json_true());
        if (it->use <= USE_PUBLIC)
            (void)json_object_set_nocheck(public, it->name, json_true());
    }
    for (struct listener *it = listeners->items; it < listeners_end(listeners); it++) {
        bool is_alone = !json_object_size(public) && json_object_size(it->host ? ports : all) == 1;
        it->is_private = it->use > USE_PUBLIC && !it->is_fixed &&
                         !json_object_get(public, it->name) &&
                         !(it->use == USE_UNKNOWN && is_alone);
    }
}

int listeners_read(const json_t *metadata, struct listeners *listeners) {
    const json_t *section = json_object_get(metadata, "addresses");
    listeners->items = allocate(json_array_size(section), sizeof *listeners->items);
    for (size_t i = 0; i < json_array_size(section); i++)
        TRY(listener_from_json(json_array_get(section, i), &listeners->items[listeners->count++]));
    find_private(listeners);
    return 0;
}

void listeners_free(struct listeners *listeners) {
    for (struct listener *it = listeners->items; it < listeners_end(listeners); it++) {
        free(it->name);
        free(it->new_path);
        close_pointed(&it->reservation);
    }
    free(listeners->items);
}

socklen_t listener_new_address(const struct listener *listener,
                               struct sockaddr_storage *ret_address) {
    *ret_address = (struct sockaddr_storage){.ss_family = (sa_family_t)listener->family};
    if (listener->host)
        return address_set(ret_address, listener->to);
    struct sockaddr_un address;
    size_t size = socket_path_address(listener->new_path ?: listener->name, &address);
    memcpy(ret_address, &address, sizeof address);
    return MIN(size + (listener->new_path ? 0 : (size_t)listener->padding), sizeof address);
}
