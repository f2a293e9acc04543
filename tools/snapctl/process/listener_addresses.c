#include "tools/snapctl/process/listener_addresses.h"

#include <netdb.h>

#include "tools/snapctl/base/output.h"
#include "tools/snapctl/snapshot/metadata.h"

static const struct listener_address *end_of(const struct listener_addresses *addresses) {
    return addresses->items + addresses->count;
}

static void describe(const struct listener *listener, pid_t init, struct listener_address *it) {
    const char *path = listener->new_path ?: listener->name;
    *it = (struct listener_address){.type = listener->type,
                                    .use = listener->use,
                                    .is_private = listener->is_private,
                                    .has_moved = listener->new_path ||
                                                 listener->from.port != listener->to.port};
    COPY_TEXT(it->name, listener->name);
    it->size = listener_new_address(listener, &it->storage);
    if (listener->host) {
        char host[INET6_ADDRSTRLEN] = "";
        (void)getnameinfo((struct sockaddr *)&it->storage, it->size, host, sizeof host, NULL, 0,
                          NI_NUMERICHOST);
        (void)snprintf(it->text, sizeof it->text, listener->family == AF_INET ? "%s:%u" : "[%s]:%u",
                       host, listener->to.port);
        (void)address_set(&it->storage, endpoint_destination(listener->to));
    } else if (init && path_is_under(path, COPY_FOLDER)) {
        (void)snprintf(it->text, sizeof it->text, "/proc/%d/root%s", init, path);
        it->size = socket_path_address(it->text, (struct sockaddr_un *)&it->storage);
    } else {
        COPY_TEXT(it->text, path);
    }
}

void listener_addresses_of(const struct listeners *listeners, pid_t init,
                           struct listener_addresses *addresses) {
    AUTO_JSON json_t *seen = json_object();
    addresses->items = allocate(listeners->count, sizeof *addresses->items);
    for (const struct listener *it = listeners->items; it < listeners_end(listeners); it++) {
        struct listener_address *address = &addresses->items[addresses->count];
        describe(it, init, address);
        AUTO_FREE char *key = text_format("%d %s", it->type, address->text);
        addresses->count += listener_is_named(it) && !it->peer && !json_object_get(seen, key);
        (void)json_object_set_nocheck(seen, key, json_true());
    }
}

int listener_addresses_read(const json_t *metadata, struct listener_addresses *addresses) {
    CLEANUP(listeners_free) struct listeners listeners = {0};
    TRY(listeners_read(metadata, &listeners));
    listener_addresses_of(&listeners, 0, addresses);
    return 0;
}

void listener_addresses_free(struct listener_addresses *addresses) {
    free(addresses->items);
    *addresses = (struct listener_addresses){0};
}

/* The lower, the more likely that the program serves on it. */
static enum listener_use rank_of(const struct listener_address *it) {
    if (it->type != SOCK_STREAM || it->use == USE_PRIVATE)
        return USE_PRIVATE;
    return MIN(it->use, it->is_private ? USE_UNKNOWN : USE_PUBLIC);
}

static enum listener_use best_rank(const struct listener_addresses *addresses) {
    enum listener_use best = USE_UNKNOWN;
    for (const struct listener_address *it = addresses->items; it < end_of(addresses); it++)
        best = MIN(best, rank_of(it));
    return best;
}

int listener_addresses_find_served(const struct listener_addresses *addresses,
                                   const struct listener_address **ret_address) {
    enum listener_use best = best_rank(addresses);
    const struct listener_address *found = NULL;
    char list[FAILURE_TEXT_MAX / 2] = "";
    bool is_clear = true;
    for (const struct listener_address *it = addresses->items; it < end_of(addresses); it++) {
        if (rank_of(it) != best)
            continue;
        size_t used = strlen(list);
        (void)snprintf(list + used, sizeof list - used, "%s%s", used ? ", " : "", it->text);
        found = found ?: it;
        is_clear &= strcmp(found->name, it->name) == 0;
    }
    if (!found)
        return fail(OUTCOME_USAGE, "the dumped program listens on nothing that is meant for "
                                   "clients; say where it serves with --to");
    if (!is_clear)
        return fail(OUTCOME_USAGE,
                    "the dumped program listens on %s; say on which it serves with --to", list);
    *ret_address = found;
    return 0;
}

json_t *listener_addresses_json(const struct listener_addresses *addresses) {
    json_t *array = json_array();
    for (const struct listener_address *it = addresses->items; it < end_of(addresses); it++) {
        uint16_t port = endpoint_of(&it->storage).port;
        const char *protocol = !port ? "unix" : it->type == SOCK_STREAM ? "tcp" : "udp";
        json_add(array, json_pack("{so ss so so sb}", "address", json_text(it->text), "protocol",
                                  protocol, "port", port ? json_count(port) : json_null(), "was",
                                  json_text(it->name), "private", it->is_private));
    }
    return array;
}

json_t *listener_addresses_pack(const struct listener_addresses *addresses) {
    json_t *array = json_array();
    for (const struct listener_address *it = addresses->items; it < end_of(addresses); it++)
        json_add(array, json_pack("[ooo iii bb]", path_json(it->name), path_json(it->text),
                                  hex_json(&it->storage, sizeof it->storage), it->size, it->type,
                                  it->use, it->is_private, it->has_moved));
    return array;
}

int listener_addresses_unpack(const json_t *json, struct listener_addresses *addresses) {
    addresses->items = allocate(json_array_size(json), sizeof *addresses->items);
    for (size_t i = 0; i < json_array_size(json); i++) {
        struct listener_address *it = &addresses->items[addresses->count++];
        json_t *name_json, *text_json, *storage;
        int is_private, has_moved;
        TRY(metadata_unpack(json_array_get(json, i), "a listener", "[ooo iii bb]", &name_json,
                            &text_json, &storage, &it->size, &it->type, &it->use, &is_private,
                            &has_moved));
        AUTO_FREE char *name = path_from_json(name_json), *text = path_from_json(text_json);
        COPY_TEXT(it->name, name ?: "");
        COPY_TEXT(it->text, text ?: "");
        (void)hex_from_json(storage, &it->storage, sizeof it->storage);
        it->is_private = is_private;
        it->has_moved = has_moved;
    }
    return 0;
}

char *listener_addresses_text(const struct listener_addresses *addresses, bool only_moved) {
    bool has_public = best_rank(addresses) <= USE_PUBLIC;
    char *text = NULL;
    for (const struct listener_address *it = addresses->items; it < end_of(addresses); it++) {
        if ((it->is_private && (has_public || rank_of(it) == USE_PRIVATE)) ||
            (only_moved && !it->has_moved))
            continue;
        AUTO_FREE char *before = text;
        text = text_format("%s%s%s%s%s", before ?: "", before ? ", and on " : "", it->text,
                           it->has_moved ? ", in place of " : "", it->has_moved ? it->name : "");
    }
    return text;
}
