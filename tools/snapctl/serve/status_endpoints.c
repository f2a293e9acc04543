/* What a service says on its health port. */
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/serve/prometheus.h"
#include "tools/snapctl/serve/service.h"

/* Not for ever: a balancer that heeds it would never send the connection that tries again. */
#define FAILED_NS (30 * NS_PER_S)

enum state {
    STATE_DOWN,
    STATE_RESTORING,
    STATE_RUNNING,
    STATE_SUSPENDING,
    STATE_SUSPENDED,
    STATE_ENDING,
    STATE_DUMPING, /* from here on a client would not be served soon */
    STATE_FAILED,
    STATE_DRAINING,
    STATE_COUNT,
};

static const char *const states[STATE_COUNT] = {
    [STATE_DOWN] = "down",           [STATE_RESTORING] = "restoring",
    [STATE_RUNNING] = "running",     [STATE_SUSPENDING] = "suspending",
    [STATE_SUSPENDED] = "suspended", [STATE_ENDING] = "ending",
    [STATE_DUMPING] = "dumping",     [STATE_FAILED] = "failed",
    [STATE_DRAINING] = "draining",
};

static const enum state phase_states[] = {
    [REPLICA_RUNNING] = STATE_RUNNING,       [REPLICA_RESTORING] = STATE_RESTORING,
    [REPLICA_RESUMING] = STATE_RESTORING,    [REPLICA_SUSPENDING] = STATE_SUSPENDING,
    [REPLICA_SUSPENDED] = STATE_SUSPENDED,   [REPLICA_ENDING] = STATE_ENDING,
    [REPLICA_RECOVERING] = STATE_SUSPENDING, [REPLICA_TIDYING] = STATE_ENDING,
    [REPLICA_GONE] = STATE_ENDING,
};

static unsigned rank_of(const struct replica *replica) {
    return replica->phase + (replica->is_retiring ? REPLICA_ENDING : 0);
}

/* The copy that the next request would go to, or NULL. */
static const struct replica *foremost(const struct model *model) {
    const struct replica *best = NULL;
    FOR_EACH_REPLICA(it, model)
    if (!best || rank_of(it) < rank_of(best))
        best = it;
    return best;
}

static enum state state_of(const struct model *model) {
    const struct replica *replica = foremost(model);
    if (model->stop_by_ns)
        return STATE_DRAINING;
    if (model->failed_ns && monotonic_ns() < model->failed_ns + FAILED_NS)
        return STATE_FAILED;
    if (!*model->current.id && model->dump_state != DUMP_FAILED)
        return STATE_DUMPING;
    return replica ? phase_states[replica->phase] : STATE_DOWN;
}

static json_t *pid_json(const struct replica *replica) {
    return replica && replica->pid && replica->phase < REPLICA_ENDING ? json_integer(replica->pid)
                                                                      : json_null();
}

static json_t *describe_copies(const struct model *model) {
    json_t *copies = json_array();
    FOR_EACH_REPLICA(it, model) {
        enum state state = phase_states[it->phase];
        if (it->is_retiring && state == STATE_RUNNING)
            state = STATE_DRAINING;
        json_add(copies, json_pack("{ss ss so so}", "state", states[state], "id",
                                   *it->id ? it->id : it->order.version.id, "pid", pid_json(it),
                                   "requests", json_count(it->backend.load)));
    }
    return copies;
}

static json_t *describe(const struct model *model) {
    const size_t *counts = model->proxy.counts;
    json_t *document = json_object();
    json_put(document, "state", json_string(states[state_of(model)]));
    json_put(document, "id", json_text(model->id));
    json_put(document, "pid", pid_json(foremost(model)));
    json_put(document, "connections", json_count(counts[PLACE_PASSING]));
    json_put(document, "queued", json_count(counts[PLACE_WAITING]));
    json_put(document, "parked", json_count(counts[PLACE_PARKED]));
    json_put(document, "restores", json_count(model->counts.restores));
    json_put(document, "failures", json_count(model->counts.failures));
    json_put(document, "last_error", json_text(model->error));
    json_put(document, "copies", describe_copies(model));
    return document;
}

/* One model that fails must not take the others out of a balancer. */
json_t *service_health(void *context, bool *ret_is_well) {
    const struct service *service = context;
    *ret_is_well = false;
    FOR_EACH_MODEL(model, service)
    *ret_is_well |= state_of(model) < STATE_DUMPING;
    if (!service->site.has_many)
        return describe(TAILQ_FIRST(&service->models));
    json_t *models = json_object();
    FOR_EACH_MODEL(model, service) {
        AUTO_FREE char *name = text_valid(model->options.name);
        json_t *document = describe(model);
        if (model->proxy.listener_count)
            json_put(document, "listen", json_text(socket_text(model->proxy.listeners->fd).text));
        json_put(models, name, document);
    }
    return json_pack("{so}", "models", models);
}

static void add_metrics(json_t *metrics, const struct model *model, json_t *labels) {
    const struct proxy *proxy = &model->proxy;
    const struct model_counts *counts = &model->counts;
    uint64_t phases[REPLICA_GONE + 1] = {0}, load = 0;
    FOR_EACH_REPLICA(it, model) {
        phases[it->phase]++;
        load += it->backend.load;
    }
    const struct {
        const char *name, *help;
        uint64_t value;
    } numbers[] = {
        {"serve_connections", "Clients that are joined to a copy.", proxy->counts[PLACE_PASSING]},
        {"serve_queued_connections", "Clients that wait for one.", proxy->counts[PLACE_WAITING]},
        {"serve_parked_connections", "Clients that have outlived a copy, and are silent.",
         proxy->counts[PLACE_PARKED]},
        {"serve_requests", "Requests in flight.", load},
        {"serve_running_copies", "Copies that have their GPU.", phases[REPLICA_RUNNING]},
        {"serve_suspended_copies", "Copies that are suspended.", phases[REPLICA_SUSPENDED]},
        {"serve_accepted_total", "Connections that were accepted.", proxy->accepted_count},
        {"serve_rejected_total", "Those that met a full queue.", proxy->rejected_count},
        {"serve_dropped_total", "Those that were reset for want of a copy or a reply.",
         proxy->dropped_count},
        {"serve_received_bytes_total", "Bytes from clients.", proxy->traffic.received_bytes},
        {"serve_sent_bytes_total", "Bytes to clients.", proxy->traffic.sent_bytes},
        {"serve_restores_total", "Copies that were restored.", counts->restores},
        {"serve_resumes_total", "Copies that were resumed.", counts->resumes},
        {"serve_failures_total", "Restores that failed, and copies that took no connection.",
         counts->failures},
        {"serve_crashes_total", "Copies that ended by themselves.", counts->crashes},
        {"serve_idle_stops_total", "Copies that were ended for being idle.", counts->idle_stops},
        {"serve_idle_suspends_total", "Suspends for being idle.", counts->idle_suspends},
        {"serve_evictions_total", "Suspends to make room.", counts->evictions},
        {"serve_rollouts_total", "Times that another dump took over.", counts->rollouts},
        {"serve_failed_rollouts_total", "Times that one could not.", counts->failed_rollouts},
    };
    AUTO_JSON json_t *named = json_pack("{so}", "name", json_text(model->options.name));
    prometheus_add_with(metrics, "serve_info", "The name that is served, and its last dump.", named,
                        "id", model->id, json_count(1));
    enum state state = state_of(model);
    for (enum state each = 0; each < STATE_COUNT; each++)
        prometheus_add_with(metrics, "serve_state", "1 for the state that it is in.", labels,
                            "state", states[each], json_count(each == state));
    for (size_t i = 0; i < COUNT_OF(numbers); i++)
        prometheus_add(metrics, numbers[i].name, numbers[i].help, labels,
                       json_count(numbers[i].value));
    prometheus_add_wakes(metrics, "serve_wake_seconds",
                         "From a client's arrival until a copy that had to come takes it.", labels,
                         counts->wakes, counts->wake_ns);
}

/* A model that has left the file may have a namesake by now. */
json_t *service_metrics(void *context) {
    const struct service *service = context;
    json_t *metrics = json_object();
    FOR_EACH_MODEL(model, service) {
        AUTO_JSON json_t *labels = json_pack("{so}", "name", json_text(model->options.name));
        if (!model->stop_by_ns || service->is_stopping)
            add_metrics(metrics, model, service->site.has_many ? labels : NULL);
    }
    return metrics;
}
