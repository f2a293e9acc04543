/* `snapctl serve`: runs copies of dumps while clients want them. */
#include "tools/snapctl/agent/client.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/progress.h"
#include "tools/snapctl/commands/exec_preloaded.h"
#include "tools/snapctl/commands/start_copy.h"
#include "tools/snapctl/criu/probe.h"
#include "tools/snapctl/serve/model_file.h"
#include "tools/snapctl/serve/service.h"
#include "tools/snapctl/serve/systemd.h"

#define DEFAULT_POOL "serve"

static json_t *texts_json(const char *const *texts, size_t most) {
    json_t *array = json_array();
    for (size_t i = 0; i < most && texts[i]; i++)
        json_add(array, json_string_nocheck(texts[i]));
    return array;
}

/* The flags that are settings of a model, but for --listen. */
static int read_settings(const struct arguments *arguments, json_t *settings) {
    for (enum option_id option = 0; option < OPTION_COUNT; option++) {
        const char *key = option_specs[option].name;
        bool may_be_blank = option_specs[option].variable || option == OPTION_DEVICE;
        const char *text =
            may_be_blank ? arguments_value(arguments, option) : arguments->options[option];
        if (option == OPTION_IO)
            text = text ?: setting_get(option_specs[option].variable);
        if (!text || option == OPTION_LISTEN || model_check_key(key) < 0)
            continue;
        json_put(settings, key,
                 option == OPTION_SET ? texts_json(arguments->values, arguments->value_count)
                                      : json_string_nocheck(text));
        TRY(model_check_setting("--", key, json_object_get(settings, key)));
    }
    if (arguments->program)
        json_put(settings, "command", texts_json((const char **)arguments->program, SIZE_MAX));
    return 0;
}

static int list_operands(const struct arguments *arguments, json_t *defaults, size_t passed_count,
                         struct model_list *list) {
    size_t count = 0;
    while (count < REPEATS_MAX && arguments->operands[count])
        count++;
    if (!count)
        return fail(OUTCOME_USAGE, "the ID is missing: snapctl serve ID --listen ADDR, or snapctl "
                                   "serve --config FILE");
    if (count > 1 && (arguments->listen_count != count || arguments->program))
        return fail(OUTCOME_USAGE, "serve needs one --listen for each ID, in the same order, and "
                                   "takes a COMMAND only with one ID");
    if (!arguments->listen_count && !passed_count)
        return fail(OUTCOME_USAGE,
                    "serve needs --listen ADDR, such as --listen 8080, or a socket from systemd");
    for (size_t i = 0; i < count; i++) {
        AUTO_JSON json_t *settings = must(json_copy(defaults));
        const char *address = count > 1 ? arguments->listens[i] : arguments->options[OPTION_LISTEN];
        if (address)
            json_put(settings, "listen", json_string_nocheck(address));
        TRY(model_list_add(list, "--", arguments->operands[i], settings));
    }
    return 0;
}

static int list_models(const struct arguments *arguments, struct service *service,
                       size_t passed_count, struct model_list *list) {
    TRY(read_settings(arguments, service->defaults));
    if (!service->file)
        TRY(list_operands(arguments, service->defaults, passed_count, list));
    else if (arguments->operands[0] || arguments->program || arguments->listen_count)
        return fail(OUTCOME_USAGE, "--config goes with no ID, COMMAND or --listen");
    else
        TRY(model_file_read(service->file, service->defaults, list));
    service->site.has_many = service->file || list->count > 1;
    if (passed_count && service->site.has_many)
        return fail(OUTCOME_USAGE, "sockets from systemd go only with one ID");
    return 0;
}

/* A store that is to get dumps is made now, so that it can be watched. */
static int find_site(const struct arguments *arguments, const struct model_list *list,
                     struct site *site) {
    bool makes_dumps = false;
    for (size_t i = 0; i < list->count; i++)
        makes_dumps |= list->items[i].command != NULL;
    TRY(parse_pool(launch_setting(arguments, OPTION_POOL) ?: DEFAULT_POOL, site->pool));
    TRY(launch_choose_criu(arguments));
    int result = arguments_dump_store(arguments, site->store);
    if (result == 0 && agent_has_store(site->store))
        return default_store(site->own_store);
    COPY_TEXT(site->own_store, site->store);
    if (result < 0 && (result != -OUTCOME_MISSING || !makes_dumps))
        return result;
    CLEANUP(store_close_pointed) struct store *store = NULL;
    return makes_dumps ? store_open(site->store, STORE_WRITE, &store) : 0;
}

/* Refuses at once what would make every restore fail. */
static int check(const struct service *service) {
    const struct model *first = TAILQ_FIRST(&service->models);
    CLEANUP(store_close_pointed) struct store *store = NULL;
    if (!service->site.has_many)
        TRY(version_check_port(&service->site, &first->current, &first->options));
    if (!criu_is_agents())
        TRY(criu_probe((char[32]){0}));
    return restore_open_store(service->site.store, &store);
}

static json_t *announce_model(const struct service *service, const struct model *model) {
    const struct proxy *proxy = &model->proxy;
    struct endpoint_text to = {""};
    if (model->options.to.count)
        to = endpoint_text(model->options.to.items);
    json_t *places = json_array();
    for (size_t i = 0; i < proxy->listener_count; i++) {
        struct endpoint_text place = socket_text(proxy->listeners[i].fd);
        json_add(places, json_text(place.text));
        if (*model->id)
            model_say(model, "Serving snapshot %s on %s", model->id, place.text);
        else
            model_say(model, "Serving its command on %s", place.text);
    }
    json_t *document = json_pack("{so so so}", "id", json_text(model->id), "listen", places, "to",
                                 json_text(to.text));
    if (service->site.has_many)
        json_put(document, "name", json_text(model->options.name));
    return document;
}

static int announce(const struct service *service) {
    struct endpoint_text health = {""};
    if (service->http_server.is_open)
        health = socket_text(service->http_server.listener.fd);
    AUTO_JSON json_t *models = json_array();
    FOR_EACH_MODEL(model, service)
    json_add(models, announce_model(service, model));
    AUTO_JSON json_t *document = service->site.has_many ? json_pack("{sO}", "models", models)
                                                        : json_incref(json_array_get(models, 0));
    json_put(document, "health", json_text(health.text));
    if (output_is_json())
        print_json(TAKE(document));
    else if (*health.text)
        print_line("Answering probes and /metrics on %s", health.text);
    return output_flush();
}

static int start(const struct arguments *arguments, struct service *service,
                 struct stream *stream) {
    CLEANUP(model_list_free) struct model_list list = {0};
    struct addresses health = {0};
    size_t passed_count;
    TRY(systemd_take_sockets(LISTENERS_MAX - 1, &passed_count));
    if (arguments->options[OPTION_HEALTH])
        TRY(addresses_parse("--health", arguments->options[OPTION_HEALTH], &health));
    TRY(list_models(arguments, service, passed_count, &list));
    TRY(find_site(arguments, &list, &service->site));
    if (arguments->options[OPTION_FROM]) {
        TRY(start_copy_stream(arguments, service->site.store, stream));
        service->site.stream = stream;
    }
    TRY(service_open(service));
    TRY(service_configure(service, &list));
    for (size_t i = 0; i < passed_count; i++)
        proxy_listen(&TAILQ_FIRST(&service->models)->proxy, SYSTEMD_FIRST_FD + (int)i);
    if (health.count)
        TRY(http_server_open(&service->http_server, &health));
    TRY(check(service));
    return announce(service);
}

int command_serve(const struct arguments *arguments) {
    AUTO_STREAM struct stream stream = STREAM_CLOSED;
    CLEANUP(service_close)
    struct service service = {.file = arguments->options[OPTION_CONFIG],
                              .defaults = json_object(),
                              .maker = child_new(NULL, NULL, NULL)};
    dump_maker_note_limits();
    descriptors_raise_limit();
    progress_hide();
    TRY(start(arguments, &service, &stream));
    int result = service_run(&service);
    clearerr(stdout); /* the log's reader may have left long ago */
    return result;
}
