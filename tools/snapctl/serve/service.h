/* `snapctl serve` as a whole: its models, its signals, and what it watches for them. */
#pragma once

#include "tools/snapctl/serve/dump_maker.h"
#include "tools/snapctl/serve/http_server.h"
#include "tools/snapctl/serve/model.h"

#define FOR_EACH_MODEL(it, service)                                                                \
    for (struct model *it = TAILQ_FIRST(&(service)->models); it; it = TAILQ_NEXT(it, link))

struct service {
    struct site site;
    const char *file; /* of its models, or NULL */
    json_t *defaults; /* for that */

    TAILQ_HEAD(, model) models;
    struct http_server http_server;
    struct watch signals, changes;
    int pool_watch;
    struct timer timer;
    bool has_work; /* that has rung */
    bool is_ready, is_stopping;
    uint64_t give_up_ns;          /* on copies that do not end */
    struct child_outcome outcome; /* a failure that has stopped it */

    /* Dumps are checked and made one at a time, since commands may use the same port. */
    struct child maker;
    struct model *making; /* or NULL */
    struct slot *maker_slot;
};

/* Set the first three. Close it whatever the result. */
int service_open(struct service *service);

/* Makes these its models. After a failure, nothing has changed. A model need have no `listen`. */
int service_configure(struct service *service, const struct model_list *list);

/* Returns after SIGTERM or SIGINT, once the copies are gone. */
int service_run(struct service *service);

void service_close(struct service *service);

/* For the HTTP server. */
json_t *service_health(void *context, bool *ret_is_well);
json_t *service_metrics(void *context);
