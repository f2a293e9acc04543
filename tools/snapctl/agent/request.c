#include "tools/snapctl/agent/request.h"

#include "common/codec/codec.h"
#include "common/settings/parse_values.h"
#include "common/store/names.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/snapshot/metadata.h"

static const char *const command_names[AGENT_COMMAND_COUNT] = {
    "open", "fetch", "dump", "restore", "forget", "name", "unname"};

static bool is_id(const char *text) {
    return strlen(text) == SNAPSHOT_ID_SIZE - 1 && !text[strspn(text, "0123456789abcdef")];
}

static bool is_tag(const char *text) {
    return strlen(text) < SNAPSHOT_TAG_SIZE &&
           (strcmp(text, "latest") == 0 || check_tag(text) == 0);
}

static bool is_engine(const char *text) {
    return strlen(text) < sizeof((struct snapshot_info){0}).engine;
}

static bool is_path(const char *text) {
    return *text == '/' && strlen(text) < PATH_MAX;
}

static bool is_anything(const char *text) {
    (void)text;
    return true;
}

#define FOR(command) (1U << AGENT_##command)
#define FOR_ALL (~0U)
#define NUMBER(name, commands, most)                                                               \
    { #name, offsetof(struct agent_request, name), commands, most, NULL, false }
#define TEXT(name, commands, is_sound)                                                             \
    { #name, offsetof(struct agent_request, name), commands, 0, is_sound, false }
#define LIST(name, commands, is_sound)                                                             \
    { #name, offsetof(struct agent_request, name), commands, 0, is_sound, true }

/* All that a caller has a say in. */
static const struct key {
    const char *name;
    size_t offset;
    unsigned commands;
    uint64_t most;
    bool (*is_sound)(const char *text);
    bool is_list;
} keys[] = {
    NUMBER(is_json, FOR_ALL, 1),
    NUMBER(timeout_ms, FOR(DUMP) | FOR(RESTORE), AGENT_TIMEOUT_MAX_MS),
    TEXT(id, FOR(RESTORE) | FOR(FORGET) | FOR(NAME), is_id),
    TEXT(tag, FOR(FETCH) | FOR(DUMP) | FOR(RESTORE) | FOR(NAME) | FOR(UNNAME), is_tag),
    NUMBER(pid, FOR(DUMP), INT_MAX),
    NUMBER(ready_port, FOR(DUMP), UINT16_MAX),
    NUMBER(keep, FOR(DUMP), INT64_MAX),
    NUMBER(compress, FOR(DUMP), UINT8_MAX + 1),
    NUMBER(leave_running, FOR(DUMP), 1),
    NUMBER(by_signal, FOR(DUMP), 1),
    TEXT(engine, FOR(DUMP), is_engine),
    LIST(includes, FOR(DUMP), is_path),
    NUMBER(foreground, FOR(RESTORE), 1),
    NUMBER(is_new_instance, FOR(RESTORE), 1),
    NUMBER(confirms, FOR(RESTORE), 1),
    TEXT(device, FOR(RESTORE), is_anything),
    TEXT(visible, FOR(RESTORE), is_anything),
    TEXT(state, FOR(RESTORE), is_path),
    LIST(values, FOR(RESTORE), is_anything),
    LIST(ports, FOR(RESTORE), is_anything),
    NUMBER(kept, FOR(FORGET), NAMING_CURRENT),
};

static json_t *value_to_json(const struct key *key, const void *place) {
    if (!key->is_sound)
        return *(const uint64_t *)place ? json_count(MIN(*(const uint64_t *)place, key->most))
                                        : NULL;
    if (!key->is_list)
        return *(const char *const *)place ? path_json(*(const char *const *)place) : NULL;
    const struct text_list *list = place;
    json_t *array = list->count ? json_array() : NULL;
    for (size_t i = 0; i < list->count; i++)
        json_add(array, path_json(list->items[i]));
    return array;
}

json_t *agent_request_to_json(const struct agent_request *request) {
    json_t *json = must(json_pack("{si ss}", "protocol", AGENT_PROTOCOL, "command",
                                  command_names[request->command]));
    for (const struct key *key = keys; key < keys + COUNT_OF(keys); key++) {
        json_t *value = value_to_json(key, (const char *)request + key->offset);
        if (value)
            json_put(json, key->name, value);
    }
    return json;
}

static bool read_text(const struct key *key, const json_t *value, const char **ret_text) {
    *ret_text =
        json_is_string(value) || json_object_get(value, "hex") ? path_from_json(value) : NULL;
    return *ret_text && key->is_sound(*ret_text);
}

static bool read_value(const struct key *key, const json_t *value, void *place) {
    if (!key->is_sound) {
        *(uint64_t *)place = (uint64_t)json_integer_value(value);
        return json_is_integer(value) && *(uint64_t *)place <= key->most;
    }
    if (!key->is_list)
        return read_text(key, value, place);
    struct text_list *list = place;
    bool is_sound = json_is_array(value) && json_array_size(value) <= AGENT_LIST_MAX;
    for (size_t i = 0; is_sound && i < json_array_size(value); i++)
        is_sound = read_text(key, json_array_get(value, i), &list->items[list->count++]);
    return is_sound;
}

static int read_key(const char *name, const json_t *value, struct agent_request *request) {
    for (const struct key *key = keys; key < keys + COUNT_OF(keys); key++)
        if (strcmp(key->name, name) == 0 && key->commands >> request->command & 1)
            return read_value(key, value, (char *)request + key->offset)
                       ? 0
                       : fail(OUTCOME_USAGE, "the request to the agent has a bad '%s'", name);
    return fail(OUTCOME_REFUSED, "the agent takes no '%.64s' from a caller", name);
}

static bool is_complete(const struct agent_request *request) {
    unsigned bit = 1U << request->command;
    return (request->id || !(bit & (FOR(RESTORE) | FOR(FORGET) | FOR(NAME)))) &&
           (request->tag || !(bit & (FOR(FETCH) | FOR(NAME) | FOR(UNNAME)))) &&
           (request->pid || bit != FOR(DUMP));
}

int agent_request_parse(const void *bytes, size_t size, struct agent_request *request) {
    if (size > AGENT_REQUEST_MAX)
        return fail(OUTCOME_USAGE, "the request to the agent is over the limit of %s",
                    size_text(AGENT_REQUEST_MAX).text);
    AUTO_JSON json_t *json = json_loadb(bytes, size, JSON_REJECT_DUPLICATES, NULL);
    if (json_number(json, "protocol") != AGENT_PROTOCOL)
        return fail(OUTCOME_REFUSED, "the request is not in the agent's protocol; use the snapctl "
                                     "of its release, which is " GPUSNAP_VERSION);
    const char *command = json_string_value(json_object_get(json, "command")) ?: "";
    while (strcmp(command, command_names[request->command]) != 0)
        if (++request->command == AGENT_COMMAND_COUNT)
            return fail(OUTCOME_REFUSED, "the agent has no command '%.64s'", command);
    const char *name;
    json_t *value;
    json_object_foreach(json, name, value) {
        if (strcmp(name, "protocol") != 0 && strcmp(name, "command") != 0)
            TRY(read_key(name, value, request));
    }
    return is_complete(request) ? 0 : fail(OUTCOME_USAGE, "the request to the agent is incomplete");
}

void agent_request_free(struct agent_request *request) {
    for (const struct key *key = keys; key < keys + COUNT_OF(keys); key++) {
        void *place = (char *)request + key->offset;
        const struct text_list *list = place;
        for (size_t i = 0; key->is_list && i < list->count; i++)
            free((char *)list->items[i]);
        if (key->is_sound && !key->is_list)
            free(*(char **)place);
    }
}
