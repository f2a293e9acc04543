/* `snapctl serve`: decides when a copy is restored, and when it is ended. */
#pragma once

#include "common/protocol/protocol.h"
#include "tools/snapctl/serve/gpu_use.h"
#include "tools/snapctl/serve/http_server.h"
#include "tools/snapctl/serve/instance.h"
#include "tools/snapctl/serve/proxy.h"

struct service {
    uint64_t idle_ns; /* 0 for never */
    uint64_t timeout_ns;
    struct proxy proxy;
    struct instance instance;
    struct gpu_use gpu_use;
    struct http_server http_server;
    struct watch signals;

    uint64_t queued_ns;      /* since when clients have waited for a running copy, or 0 */
    uint64_t wanted_ns;      /* since when clients have waited for a copy, or 0 */
    uint64_t joined_before;  /* the proxy's count when the copy was restored */
    uint64_t stop_by_ns;     /* 0 until it is told to stop */
    uint64_t failed_ns;      /* of the last wake, if that failed; otherwise 0 */
    uint64_t retry_pause_ns; /* after that */
    char error[FAILURE_TEXT_MAX];

    uint64_t restore_count, failure_count, crash_count, sleep_count;
    uint64_t wakes[WAKE_BUCKETS], wake_ns;
};

/* Opens the loop, and sets the handlers. The proxy and the HTTP server are the caller's to open. */
int service_prepare(struct service *service);

/* Returns after SIGTERM or SIGINT, once the copy is gone. */
int service_run(struct service *service);

/* For the HTTP server. */
json_t *service_health(void *context, bool *ret_is_well);
json_t *service_metrics(void *context);
