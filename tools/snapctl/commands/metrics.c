/* `snapctl metrics`: prints or serves Prometheus metrics. */
#include <errno.h>
#include <signal.h>
#include <unistd.h>

#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/progress.h"
#include "tools/snapctl/cli/parse_arguments.h"
#include "tools/snapctl/serve/http_server.h"
#include "tools/snapctl/serve/process_store_metrics.h"
#include "tools/snapctl/serve/prometheus.h"

/* Well within the ten seconds that Prometheus gives a scrape. */
#define DEFAULT_PATIENCE_MS 1000

struct exporter {
    char store[PATH_MAX];
    uint64_t patience_ms;
    bool store_must_exist, is_stopped;
};

/* What cannot be read must not hide the rest. */
static void note_part(json_t *metrics, const char *part, int result) {
    if (result < 0)
        print_warning("%s", failure_text());
    prometheus_add_with(metrics, "scrape_success", "Whether this part could be read.", NULL, "part",
                        part, json_count(result == 0));
}

static int add_store(json_t *metrics, const struct exporter *exporter) {
    if (exporter->store_must_exist && access(exporter->store, F_OK) < 0)
        return fail_errno(errno, "cannot read the store %s", exporter->store);
    return metrics_add_store(metrics, exporter->store);
}

static json_t *scrape(void *context) {
    const struct exporter *exporter = context;
    json_t *metrics = json_object();
    note_part(metrics, "processes", metrics_add_processes(metrics, exporter->patience_ms));
    note_part(metrics, "store", add_store(metrics, exporter));
    return metrics;
}

static json_t *describe_paths(void *context, bool *ret_is_well) {
    (void)context;
    *ret_is_well = true;
    return json_pack("{ss}", "metrics", "/metrics");
}

static void on_signal(void *owner, struct watch *signals) {
    struct exporter *exporter = owner;
    int signal = loop_take_signal(signals);
    exporter->is_stopped |= signal == SIGTERM || signal == SIGINT;
}

static int answer_scrapes(struct exporter *exporter, const char *address) {
    struct addresses addresses;
    struct watch signals = {-1, 0, on_signal, exporter, NULL};
    CLEANUP(http_server_close)
    struct http_server http_server = {
        .metrics = scrape, .health = describe_paths, .context = exporter};
    TRY(addresses_parse("--listen", address, &addresses));
    TRY(loop_open(&signals, false));
    TRY(http_server_open(&http_server, &addresses));
    struct endpoint_text place = socket_text(http_server.listener.fd);
    if (output_is_json())
        print_json(json_pack("{s[s]}", "listen", place.text));
    else
        print_line("Answering scrapes of http://%s/metrics", place.text);
    TRY(output_flush());
    while (!exporter->is_stopped)
        loop_turn(NEVER);
    return 0;
}

int command_metrics(const struct arguments *arguments) {
    struct exporter exporter = {.patience_ms = DEFAULT_PATIENCE_MS,
                                .store_must_exist = arguments_value(arguments, OPTION_STORE)};
    TRY(arguments_store(arguments, exporter.store));
    if (arguments->options[OPTION_TIMEOUT])
        TRY(arguments_timeout(arguments, &exporter.patience_ms));
    progress_hide();
    if (arguments->options[OPTION_LISTEN])
        return answer_scrapes(&exporter, arguments->options[OPTION_LISTEN]);

    AUTO_JSON json_t *metrics = scrape(&exporter);
    AUTO_FREE char *text = prometheus_text(metrics);
    if (output_is_json())
        print_json(TAKE(metrics));
    else
        (void)fputs(text, stdout);
    return 0;
}
