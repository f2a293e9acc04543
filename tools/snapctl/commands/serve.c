/* `snapctl serve`: runs a copy of a dump while clients want it. */
#include "common/settings/parse_values.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/progress.h"
#include "tools/snapctl/commands/start_copy.h"
#include "tools/snapctl/serve/service.h"
#include "tools/snapctl/serve/systemd.h"
#include "tools/snapctl/snapshot/open.h"

#define DEFAULT_IDLE "60"
#define DEFAULT_QUEUE "1024"
#define QUEUE_MAX 1000000
#define OWN_FDS (PROBES_MAX + LISTENERS_MAX + 24)

struct options {
    struct addresses listen, to, health; /* with a count of 0 if not given */
    size_t passed_count;                 /* of sockets from systemd */
    unsigned queue_max;
    char store[PATH_MAX];
};

static int read_address(const struct arguments *arguments, enum option_id option,
                        struct addresses *ret_addresses) {
    const char *text = arguments->options[option];
    return text ? addresses_parse(option_specs[option].name, text, ret_addresses) : 0;
}

static int read_options(const struct arguments *arguments, struct options *options) {
    const char *queue = arguments->options[OPTION_QUEUE];
    TRY(systemd_take_sockets(LISTENERS_MAX - 1, &options->passed_count));
    TRY(read_address(arguments, OPTION_LISTEN, &options->listen));
    TRY(read_address(arguments, OPTION_TO, &options->to));
    TRY(read_address(arguments, OPTION_HEALTH, &options->health));
    if (!options->listen.count && !options->passed_count)
        return fail(OUTCOME_USAGE, "serve needs --listen ADDR, or a socket from systemd");
    if (!options->to.count || !address_port(options->to.items))
        return fail(OUTCOME_USAGE, "serve needs --to, with the port that the program listens on");
    TRY(parse_count(OPTION_QUEUE, queue ? queue : DEFAULT_QUEUE, QUEUE_MAX, &options->queue_max));
    return arguments_store(arguments, options->store);
}

static int open_ports(struct service *service, const struct options *options) {
    for (size_t i = 0; i < options->passed_count; i++)
        proxy_listen(&service->proxy, SYSTEMD_FIRST_FD + (int)i);
    if (options->listen.count) {
        int fd;
        TRY(addresses_listen(&options->listen, &fd));
        proxy_listen(&service->proxy, fd);
    }
    return options->health.count ? http_server_open(&service->http_server, &options->health) : 0;
}

static int announce(const struct service *service) {
    const struct proxy *proxy = &service->proxy;
    struct endpoint_text to = endpoint_text(proxy->to.items), health = {""};
    if (service->http_server.is_open)
        health = socket_text(service->http_server.listener.fd);
    AUTO_JSON json_t *places = json_array();
    for (size_t i = 0; i < proxy->listener_count; i++) {
        struct endpoint_text place = socket_text(proxy->listeners[i].fd);
        json_add(places, json_text(place.text));
        if (!output_is_json())
            print_line("Serving snapshot %s on %s, from %s", service->instance.id, place.text,
                       to.text);
    }
    if (output_is_json())
        print_json(json_pack("{sssOssso}", "id", service->instance.id, "listen", places, "to",
                             to.text, "health", json_text(health.text)));
    else if (*health.text)
        print_line("Answering probes and /metrics on %s", health.text);
    return output_flush();
}

static int serve(struct service *service, const struct options *options) {
    TRY(open_ports(service, options));
    TRY(instance_check(&service->instance));
    TRY(announce(service));
    int result = service_run(service);
    clearerr(stdout); /* the log's reader may have left long ago */
    return result;
}

/* An outage of the remote must not keep a dump that has been pulled from being served. */
static int find_pushed(const struct arguments *arguments, struct stream *stream,
                       struct instance *instance) {
    TRY(start_copy_stream(arguments, instance->store, stream));
    int result = stream_find(stream, instance->name, &instance->pushed);
    AUTO_FREE char *cause = must(strdup(failure_text()));
    stream_hang_up(stream);
    if (result == 0)
        instance->source = &stream->source;
    else if (stored_find(instance->store, instance->name, &(struct snapshot_info){0}) == 0)
        print_warning("going on without the remote: %s", cause);
    else
        return fail(-result, "%s", cause);
    return 0;
}

int command_serve(const struct arguments *arguments) {
    struct options options = {0};
    struct service service = {.instance = {.store = options.store,
                                           .name = arguments->operands[0],
                                           .addresses = &options.to}};
    const char *idle = arguments_value(arguments, OPTION_IDLE);
    uint64_t idle_ms;
    TRY(read_options(arguments, &options));
    TRY(parse_idle(idle ? idle : DEFAULT_IDLE, &idle_ms));
    TRY(start_copy_options(arguments, &service.instance.options));
    service.instance.options.is_new_instance = true;
    service.idle_ns = idle_ms * NS_PER_MS;
    service.timeout_ns = service.instance.options.timeout_ms * NS_PER_MS;
    progress_hide();

    AUTO_STREAM struct stream stream = STREAM_CLOSED;
    if (arguments->options[OPTION_FROM])
        TRY(find_pushed(arguments, &stream, &service.instance));
    TRY(instance_open(&service.instance));
    TRY(service_prepare(&service));
    TRY(proxy_open(&service.proxy, &options.to, options.queue_max, OWN_FDS));
    int result = serve(&service, &options);
    proxy_close(&service.proxy);
    http_server_close(&service.http_server);
    return result;
}
