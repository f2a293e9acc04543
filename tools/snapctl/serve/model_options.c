#include "tools/snapctl/serve/model_options.h"

#include "common/settings/parse_values.h"
#include "common/store/tag.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/process/wait_until_ready.h"

#define COUNT_MAX 1000000
#define SUSPEND_MIN_NS (5 * NS_PER_S) /* by default; a shorter wait is not worth a swap */

static const char *const keys[] = {
    "listen",        "dump", "command", "when-ready", "to",     "replicas", "concurrency",
    "suspend-after", "idle", "queue",   "timeout",    "device", "set",      "io"};

int model_check_key(const char *key) {
    struct suggestion suggestion = {.typed = key};
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        if (strcmp(key, keys[i]) == 0)
            return 0;
        suggestion_offer(&suggestion, keys[i]);
    }
    if (suggestion.best)
        return fail(OUTCOME_USAGE, "'%s' is not a key; did you mean %s?", key, suggestion.best);
    return fail(OUTCOME_USAGE,
                "'%s' is not a key; a model's settings go under models, and its name there. "
                "--health, --store, --pool, --from and --criu are only flags",
                key);
}

static int read_count(const char *text, unsigned most, unsigned *ret_count) {
    char *end;
    long count = strtol(text, &end, 10);
    if (count < 1 || count > most || end[strspn(end, " \t\r\n")])
        return fail(OUTCOME_USAGE, "'%s' is not a number from 1 to %u", text, most);
    *ret_count = (unsigned)count;
    return 0;
}

static int read_time(int (*parse)(const char *, uint64_t *), const char *text, uint64_t *ret_ns) {
    uint64_t ms;
    TRY(parse(text, &ms));
    *ret_ns = ms * NS_PER_MS;
    return 0;
}

static int read_name(const char *text, char ret_name[SNAPSHOT_TAG_SIZE]) {
    if (!tag_normalize(text, ret_name) || !*ret_name)
        return fail(OUTCOME_USAGE, "a name has from 1 to %d bytes", SNAPSHOT_TAG_SIZE - 1);
    return 0;
}

static int check_values(const json_t *values) {
    for (size_t i = 0; i < json_array_size(values); i++) {
        const char *text = json_string_value(json_array_get(values, i));
        if (*text == '=' || !strchr(text, '='))
            return fail(OUTCOME_USAGE, "'%s' is not of the form KEY=VALUE", text);
    }
    return 0;
}

#define IS(name) (strcmp(key, name) == 0)

static int read_value(const char *key, const json_t *value, struct model_options *options) {
    const char *text = json_string_value(value);
    if (IS("set"))
        return check_values(options->values = value);
    if (IS("command"))
        return json_array_size(options->command = value) ? 0 : fail(OUTCOME_USAGE, "it is empty");
    if (!text)
        return fail(OUTCOME_USAGE, "it takes one value, and not a list");
    if (IS("dump"))
        return read_name(text, options->dump);
    if (IS("when-ready"))
        return ready_check_url(options->ready_url = text);
    if (IS("replicas"))
        return read_count(text, REPLICAS_MAX, &options->replicas);
    if (IS("concurrency") || IS("queue"))
        return read_count(text, COUNT_MAX,
                          IS("queue") ? &options->queue_max : &options->concurrency);
    if (IS("idle") || IS("suspend-after"))
        return read_time(parse_idle, text, IS("idle") ? &options->idle_ns : &options->suspend_ns);
    if (IS("timeout"))
        return read_time(parse_duration, text, &options->timeout_ns);
    if (IS("io"))
        return parse_reading(text, &options->reading);
    options->device = text;
    return 0;
}

static int read_setting(const char *prefix, const char *key, const json_t *value,
                        struct model_options *options) {
    AUTO_FREE char *label = text_format("%s%s", prefix, key);
    const char *text = json_string_value(value);
    if (text && (IS("listen") || IS("to"))) {
        TRY(addresses_parse(label, text, IS("to") ? &options->to : &options->listen));
        if (IS("to") && !address_port(options->to.items))
            return fail(OUTCOME_USAGE, "%s needs the port that the program listens on", label);
        return 0;
    }
    return read_value(key, value, options) < 0
               ? fail(OUTCOME_USAGE, "%s: %s", label, failure_text())
               : 0;
}

int model_check_setting(const char *prefix, const char *key, const json_t *value) {
    return read_setting(prefix, key, value, &(struct model_options){0});
}

static int check_command(const char *prefix, struct model_options *options) {
    if (check_tag(options->dump) < 0)
        return fail(OUTCOME_USAGE, "a command's dump needs a tag: %s", failure_text());
    if (!options->ready_url)
        return fail(OUTCOME_USAGE,
                    "a command needs %swhen-ready, with a URL that it answers once it can be "
                    "dumped, such as localhost:8000/health",
                    prefix);
    return 0;
}

static int read_options(const char *prefix, const char *name, json_t *settings,
                        struct model_options *options) {
    *options = (struct model_options){.settings = json_incref(settings),
                                      .reading = READING_AUTO,
                                      .queue_max = 1024,
                                      .replicas = 1,
                                      .concurrency = 1,
                                      .idle_ns = 60 * NS_PER_S,
                                      .timeout_ns = 30 * NS_PER_S};
    TRY(read_name(name, options->name));
    COPY_TEXT(options->dump, options->name);
    const char *key;
    const json_t *value;
    json_object_foreach(settings, key, value) TRY(read_setting(prefix, key, value, options));
    if (!json_object_get(settings, "suspend-after") && options->idle_ns)
        options->suspend_ns = MAX(options->idle_ns / 2, SUSPEND_MIN_NS);
    return options->command ? check_command(prefix, options) : 0;
}

int model_list_add(struct model_list *list, const char *prefix, const char *name,
                   json_t *settings) {
    TRY(array_reserve(&list->items, &list->capacity, list->count + 1, sizeof *list->items));
    struct model_options *added = &list->items[list->count++];
    TRY(read_options(prefix, name, settings, added));
    for (const struct model_options *other = list->items; other < added; other++) {
        if (strcmp(other->name, added->name) == 0)
            return fail(OUTCOME_USAGE, "there are two models called '%s'", name);
        if (addresses_are_one(&other->listen, &added->listen))
            return fail(OUTCOME_USAGE, "'%s' and '%s' both listen on %s", other->name, name,
                        endpoint_text(added->listen.items).text);
    }
    return 0;
}

void model_list_free(struct model_list *list) {
    while (list->count)
        json_decref(list->items[--list->count].settings);
    free(list->items);
}

const char **texts_of(const json_t *array, size_t gap) {
    const char **texts = allocate(gap + json_array_size(array) + 1, sizeof *texts);
    for (size_t i = 0; i < json_array_size(array); i++)
        texts[gap + i] = json_string_value(json_array_get(array, i));
    return texts;
}
