/* What a service says on its health port. */
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/serve/prometheus.h"
#include "tools/snapctl/serve/service.h"

/* Not for ever: a balancer that heeds it would never send the connection that tries again. */
#define FAILED_NS (30 * NS_PER_S)

/* These follow the instance's phases. */
enum {
    STATE_FAILED = INSTANCE_ENDING + 1,
    STATE_DRAINING,
    STATE_COUNT,
};

static const char *const states[STATE_COUNT] = {
    [INSTANCE_DOWN] = "down",       [INSTANCE_RESTORING] = "restoring",
    [INSTANCE_RUNNING] = "running", [INSTANCE_ENDING] = "ending",
    [STATE_FAILED] = "failed",      [STATE_DRAINING] = "draining",
};

static unsigned state_of(const struct service *service) {
    if (service->stop_by_ns)
        return STATE_DRAINING;
    if (service->failed_ns && monotonic_ns() < service->failed_ns + FAILED_NS)
        return STATE_FAILED;
    return service->instance.phase;
}

json_t *service_health(void *context, bool *ret_is_well) {
    const struct service *service = context;
    const struct instance *instance = &service->instance;
    const size_t *counts = service->proxy.counts;
    unsigned state = state_of(service);
    *ret_is_well = state < STATE_FAILED;
    json_t *document = json_object();
    json_put(document, "state", json_string(states[state]));
    json_put(document, "id", json_string(instance->id));
    json_put(document, "pid", instance->pid ? json_integer(instance->pid) : json_null());
    json_put(document, "connections", json_count(counts[PLACE_PASSING]));
    json_put(document, "queued", json_count(counts[PLACE_WAITING]));
    json_put(document, "parked", json_count(counts[PLACE_PARKED]));
    json_put(document, "restores", json_count(service->restore_count));
    json_put(document, "failures", json_count(service->failure_count));
    json_put(document, "last_error", json_text(service->error));
    return document;
}

json_t *service_metrics(void *context) {
    const struct service *service = context;
    const struct proxy *proxy = &service->proxy;
    const struct {
        const char *name, *help;
        uint64_t value;
    } numbers[] = {
        {"serve_connections", "Clients that are joined to the copy.", proxy->counts[PLACE_PASSING]},
        {"serve_queued_connections", "Clients that wait for it.", proxy->counts[PLACE_WAITING]},
        {"serve_parked_connections", "Clients that have outlived a copy, and are silent.",
         proxy->counts[PLACE_PARKED]},
        {"serve_accepted_total", "Connections that were accepted.", proxy->accepted_count},
        {"serve_rejected_total", "Those that met a full queue.", proxy->rejected_count},
        {"serve_dropped_total", "Those that were reset for want of a copy or a reply.",
         proxy->dropped_count},
        {"serve_received_bytes_total", "Bytes from clients.", proxy->traffic.received_bytes},
        {"serve_sent_bytes_total", "Bytes to clients.", proxy->traffic.sent_bytes},
        {"serve_restores_total", "Copies that were restored.", service->restore_count},
        {"serve_failures_total", "Restores that failed, and copies that took no connection.",
         service->failure_count},
        {"serve_crashes_total", "Copies that ended by themselves.", service->crash_count},
        {"serve_idle_stops_total", "Copies that were ended for being idle.", service->sleep_count},
    };
    json_t *metrics = json_object();
    AUTO_JSON json_t *labels = json_pack("{so}", "name", json_text(service->instance.name));
    prometheus_add_with(metrics, "serve_info", "The name that is served, and its last dump.",
                        labels, "id", service->instance.id, json_count(1));
    unsigned state = state_of(service);
    for (unsigned each = 0; each < STATE_COUNT; each++)
        prometheus_add_with(metrics, "serve_state", "1 for the state that it is in.", NULL, "state",
                            states[each], json_count(each == state));
    for (size_t i = 0; i < COUNT_OF(numbers); i++)
        prometheus_add(metrics, numbers[i].name, numbers[i].help, NULL,
                       json_count(numbers[i].value));
    prometheus_add_wakes(metrics, "serve_wake_seconds",
                         "From a client's arrival until a new copy takes it.", NULL, service->wakes,
                         service->wake_ns);
    return metrics;
}
