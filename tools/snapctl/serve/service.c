#include "tools/snapctl/serve/service.h"

#include <signal.h>

#include "tools/snapctl/base/output.h"
#include "tools/snapctl/serve/prometheus.h"
#include "tools/snapctl/serve/systemd.h"

#define RETRY_PAUSE_MIN_NS (250 * NS_PER_MS)
#define RETRY_PAUSE_MAX_NS (16 * NS_PER_S)
#define BUSY_RECHECK_NS (50 * NS_PER_MS)
#define LAST_WORK_NS (250 * NS_PER_MS) /* when stopping, a gap this long ends the copy's work */
#define ENDING_MIN_NS (5 * NS_PER_S)   /* the driver takes a while to let a process go */

/* A reply may take this many times --timeout without a byte. There has to be a bound, since what
 * looks like a request may be half of one, or need no answer. */
#define REPLY_TIMEOUTS 20

__attribute__((format(printf, 1, 2))) static void say(const char *format, ...) {
    if (output_is_json())
        return;
    AUTO_FREE char *text = TEXT_OF_ARGUMENTS(format);
    print_line("%s", text);
    (void)fflush(stdout);
}

static uint64_t reply_patience_ns(const struct service *service, uint64_t now_ns) {
    return MIN(service->timeout_ns, now_ns / REPLY_TIMEOUTS) * REPLY_TIMEOUTS;
}

/* A shortage may pass, so for that the clients wait on, within --timeout. */
static void note_failure(struct service *service, int result) {
    service->failed_ns = monotonic_ns();
    service->retry_pause_ns =
        MIN(MAX(service->retry_pause_ns * 2, RETRY_PAUSE_MIN_NS), RETRY_PAUSE_MAX_NS);
    service->failure_count++;
    COPY_TEXT(service->error, failure_text());
    print_error(service->error);
    if (result == -OUTCOME_RETRY &&
        service->failed_ns + service->retry_pause_ns < service->wanted_ns + service->timeout_ns)
        return;
    proxy_drop_queue(&service->proxy);
    service->wanted_ns = 0;
}

/* A wake ends when the copy takes its first connection. */
static void note_wake(struct service *service) {
    if (!service->wanted_ns || service->proxy.joined_count == service->joined_before)
        return;
    uint64_t wake_ns = monotonic_ns() - service->wanted_ns;
    service->wakes[prometheus_wake_bucket(wake_ns)]++;
    service->wake_ns += wake_ns;
    service->proxy.traffic.moved_ns = monotonic_ns(); /* its first client may be about to speak */
    service->wanted_ns = service->failed_ns = service->retry_pause_ns = 0;
    say("Restored snapshot %s as process %d in %s", service->instance.id, service->instance.pid,
        duration_text(wake_ns).text);
}

static void on_channel(void *owner, struct watch *channel) {
    (void)channel;
    struct service *service = owner;
    int result = instance_read(&service->instance);
    if (result == 0) {
        service->restore_count++;
        gpu_use_start(&service->gpu_use, service->instance.init,
                      reply_patience_ns(service, monotonic_ns()));
    } else if (service->wanted_ns) {
        note_failure(service, result);
    } else {
        service->crash_count++;
        COPY_TEXT(service->error, failure_text());
        print_warning("%s; the next connection restores another copy", service->error);
    }
}

static void on_signal(void *owner, struct watch *signals) {
    struct service *service = owner;
    int signal = loop_take_signal(signals);
    if (signal == SIGCHLD) {
        instance_collect(&service->instance);
    } else if (signal) {
        service->stop_by_ns = monotonic_ns() + (service->stop_by_ns ? 0 : service->timeout_ns);
        systemd_notify("STOPPING=1");
    }
}

int service_prepare(struct service *service) {
    service->instance.channel = (struct watch){-1, 0, on_channel, service};
    service->gpu_use.channel.fd = -1;
    service->signals = (struct watch){-1, 0, on_signal, service};
    service->http_server = (struct http_server){
        .metrics = service_metrics, .health = service_health, .context = service};
    return loop_open(&service->signals);
}

/* Each of the next three returns when it next needs a turn. */

static uint64_t wake_if_wanted(struct service *service) {
    uint64_t now_ns = monotonic_ns(), retry_ns = service->failed_ns + service->retry_pause_ns;
    if (!service->proxy.counts[PLACE_WAITING])
        return NEVER;
    if (!service->wanted_ns) {
        if (!proxy_wants_program(&service->proxy))
            return now_ns + NS_PER_MS; /* nothing announces a first word */
        service->wanted_ns = now_ns;
        service->joined_before = service->proxy.joined_count;
    }
    if (service->instance.phase != INSTANCE_DOWN)
        return NEVER;
    if (now_ns < retry_ns)
        return retry_ns;
    int result = instance_restore(&service->instance);
    if (result < 0)
        note_failure(service, result);
    return result < 0 ? 0 : NEVER;
}

/* Whether the copy has moved no byte, and has not used the GPU, for so long. */
static bool is_quiet_for(struct service *service, uint64_t quiet_ns, uint64_t *ret_next_ns) {
    return gpu_use_is_over(&service->gpu_use, service->proxy.traffic.moved_ns, quiet_ns,
                           ret_next_ns);
}

/* Its backlog is full, and it has taken no connection, moved no byte and not used the GPU for as
 * long as a reply may take. The clients that wait have sent it nothing, so the next copy can have
 * them. */
static bool end_if_hung(struct service *service) {
    struct proxy *proxy = &service->proxy;
    uint64_t since_ns = MAX(MAX(proxy->traffic.moved_ns, proxy->joined_ns), service->queued_ns);
    uint64_t next_ns; /* the proxy's dialling brings turns */
    if (!gpu_use_is_over(&service->gpu_use, since_ns, reply_patience_ns(service, monotonic_ns()),
                         &next_ns))
        return false;
    service->crash_count++;
    (void)snprintf(service->error, sizeof service->error, "process %d has hung",
                   service->instance.pid);
    print_warning("%s; restoring another copy", service->error);
    proxy_park(proxy);
    instance_end(&service->instance);
    return true;
}

/* A program may begin to listen only once it is restored. */
static uint64_t give_up_if_not_listening(struct service *service) {
    struct proxy *proxy = &service->proxy;
    if (!proxy->refused_since_ns || monotonic_ns() < proxy->refused_since_ns + service->timeout_ns)
        return NEVER; /* the proxy's dialling brings turns */
    note_failure(
        service,
        fail(OUTCOME_FAILED, "process %d takes no connection at %s (%s); is --to where it listens?",
             service->instance.pid, endpoint_text(proxy->to.items).text, strerror(proxy->refusal)));
    /* It may have stopped listening in order to finish its replies, or its work on the GPU. */
    if (!proxy->counts[PLACE_PASSING] && !service->gpu_use.was_busy)
        instance_end(&service->instance);
    return 0;
}

static uint64_t end_if_idle(struct service *service) {
    struct proxy *proxy = &service->proxy;
    uint64_t now_ns = monotonic_ns(), next_ns;
    if (!service->idle_ns || service->instance.restorer) /* which may be filling the store */
        return NEVER;
    if (now_ns < proxy->traffic.moved_ns + BUSY_RECHECK_NS ||
        proxy_is_busy(proxy, now_ns - reply_patience_ns(service, now_ns)))
        return now_ns + BUSY_RECHECK_NS;
    if (!is_quiet_for(service, service->idle_ns, &next_ns))
        return next_ns;
    say("Ending process %d, after %s without traffic", service->instance.pid,
        duration_text(now_ns - proxy->traffic.moved_ns).text);
    service->sleep_count++;
    proxy_park(proxy);
    instance_end(&service->instance);
    return 0;
}

static uint64_t advance(struct service *service) {
    bool runs = service->instance.phase == INSTANCE_RUNNING;
    uint64_t proxy_ns = proxy_advance(&service->proxy, runs), own_ns;
    bool is_queued = runs && service->proxy.counts[PLACE_WAITING];
    if (!is_queued || !service->queued_ns)
        service->queued_ns = is_queued ? monotonic_ns() : 0;
    note_wake(service);
    if (!runs)
        own_ns = wake_if_wanted(service);
    else if (is_queued)
        own_ns = end_if_hung(service) ? 0 : give_up_if_not_listening(service);
    else
        own_ns = end_if_idle(service);
    return MIN(proxy_ns, own_ns);
}

/* Brings *next_ns forward to when it next needs a turn. */
static bool is_over(struct service *service, uint64_t *next_ns) {
    if (!service->stop_by_ns)
        return false;
    size_t left = proxy_drain(&service->proxy);
    uint64_t gpu_ns = NEVER;
    bool has_work = left || (service->instance.phase == INSTANCE_RUNNING &&
                             !is_quiet_for(service, LAST_WORK_NS, &gpu_ns));
    *next_ns = MIN(MIN(*next_ns, gpu_ns), service->stop_by_ns);
    if (has_work && monotonic_ns() < service->stop_by_ns)
        return false;
    if (left)
        print_warning("stopping with %zu connection%s still open", left, left == 1 ? "" : "s");
    return true;
}

int service_run(struct service *service) {
    systemd_notify("READY=1");
    for (;;) {
        uint64_t next_ns = advance(service);
        if (is_over(service, &next_ns))
            break;
        gpu_use_age(&service->gpu_use);
        loop_turn(next_ns);
    }

    proxy_close(&service->proxy);
    instance_end(&service->instance);
    uint64_t deadline_ns = monotonic_ns() + MAX(service->timeout_ns, ENDING_MIN_NS);
    while (service->instance.phase != INSTANCE_DOWN) {
        if (monotonic_ns() > deadline_ns)
            return fail(OUTCOME_RETRY, "timed out: the copy was killed, but has not yet ended");
        loop_turn(deadline_ns);
    }
    return 0;
}
