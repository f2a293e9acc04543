#include "tools/snapctl/serve/service.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/inotify.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/pool/eviction.h"
#include "common/store/names.h"
#include "tools/snapctl/agent/client.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/serve/model_file.h"
#include "tools/snapctl/serve/systemd.h"

#define ENDING_MIN_NS (5 * NS_PER_S) /* the driver takes a while to let a process go */
#define OWN_FDS (PROBES_MAX + 32)

/* Each of these folders may be yet to come, or have been replaced. */
static void note_store_change(struct service *service) {
    static const char *const parts[] = {"", "snapshots", NAMES_FOLDER};
    for (size_t i = 0; i < COUNT_OF(parts); i++) {
        AUTO_FREE char *path = text_format("%s/%s", store_real_path(service->site.store), parts[i]);
        if (inotify_add_watch(service->changes.fd, path,
                              i ? IN_MOVED_TO | IN_DELETE : IN_CREATE | IN_MOVED_TO) < 0 &&
            errno != ENOENT)
            print_warning("cannot watch %s, so send SIGHUP after a new dump: %s", path,
                          strerror(errno));
    }
    version_forget_listing();
    service->site.store_changes++;
}

static void on_changes(void *owner, struct watch *changes) {
    struct service *service = owner;
    _Alignas(struct inotify_event) char events[4096];
    bool is_of_store = false;
    for (ssize_t size; (size = read(changes->fd, events, sizeof events)) > 0;) {
        for (const char *at = events; at < events + size;) {
            const struct inotify_event *event = (const struct inotify_event *)at;
            is_of_store |= event->wd != service->pool_watch;
            at += sizeof *event + event->len;
        }
    }
    if (is_of_store)
        note_store_change(service);
    timers_hasten();
}

static struct model *find_model(const struct service *service, const char *name) {
    FOR_EACH_MODEL(model, service)
    if (!model->stop_by_ns && strcmp(model->options.name, name) == 0)
        return model;
    return NULL;
}

/* A port stays open, whichever model it goes to. */
static int listen_for(const struct service *service, const struct model_options *options,
                      int *ret_fd) {
    FOR_EACH_MODEL(model, service) {
        const struct model_options *old = &model->options;
        bool is_same = addresses_are_one(&old->listen, &options->listen) ||
                       (strcmp(old->name, options->name) == 0 &&
                        json_equal(json_object_get(old->settings, "listen"),
                                   json_object_get(options->settings, "listen")));
        if (is_same && model->proxy.listener_count) {
            *ret_fd = fcntl(model->proxy.listeners[0].fd, F_DUPFD_CLOEXEC, 0);
            return *ret_fd < 0 ? fail_errno(errno, "cannot keep its port") : 0;
        }
    }
    return options->listen.count ? addresses_listen(&options->listen, ret_fd) : 0;
}

struct preparation {
    struct watch listener;
    struct version remote;
};

static int prepare(const struct service *service, const struct model_options *options,
                   struct preparation *preparation) {
    const struct site *site = &service->site;
    if (site->stream && !options->command)
        TRY(version_find_remote(site, options->dump, &preparation->remote));
    if (!options->command && agent_fetch(options->dump) < 0)
        print_warning("going on without the remote: %s", failure_text());
    if (!options->command)
        TRY(version_find(site, options->dump, &preparation->remote, &(struct version){0}));
    return listen_for(service, options, &preparation->listener.fd);
}

static void stop_making(struct service *service) {
    child_end(&service->maker, SIGTERM);
    service->making = NULL;
    if (!service->maker_slot)
        return;
    member_table_act_for(service->maker_slot);
    eviction_leave_queue();
    member_table_free_slot(TAKE(service->maker_slot));
}

static void apply(struct service *service, const struct model_list *list,
                  struct preparation *preparations) {
    FOR_EACH_MODEL(model, service) {
        const struct model_options *options = list->items;
        while (options < list->items + list->count &&
               strcmp(options->name, model->options.name) != 0)
            options++;
        bool stays = options < list->items + list->count;
        if (model == service->making &&
            !(stays && json_equal(options->settings, model->options.settings)))
            stop_making(service);
        if (!stays)
            model_stop(model, reply_patience_ns(&model->options));
        proxy_stop_listening(&model->proxy);
    }
    for (size_t i = 0; i < list->count; i++) {
        struct model *model = find_model(service, list->items[i].name);
        if (!model) {
            model = model_new(&service->site, &service->timer);
            TAILQ_INSERT_TAIL(&service->models, model, link);
        }
        if (preparations[i].listener.fd >= 0)
            proxy_listen(&model->proxy, preparations[i].listener.fd);
        model_configure(model, &list->items[i], &preparations[i].remote);
    }
    timer_set(&service->timer, 0);
}

int service_configure(struct service *service, const struct model_list *list) {
    AUTO_FREE struct preparation *preparations = allocate(list->count, sizeof *preparations);
    TRY(proxies_check_descriptors(list->count));
    note_store_change(service);
    for (size_t i = 0; i < list->count; i++) {
        preparations[i].listener.fd = -1;
        int result = prepare(service, &list->items[i], &preparations[i]);
        if (result == 0)
            continue;
        for (size_t k = 0; k < i; k++)
            listener_close(&preparations[k].listener);
        if (!service->site.has_many)
            return result;
        return fail(-result, "%s: %s", list->items[i].name, failure_text());
    }
    apply(service, list, preparations);
    return 0;
}

static int reread_file(struct service *service) {
    CLEANUP(model_list_free) struct model_list list = {0};
    TRY(model_file_read(service->file, service->defaults, &list));
    return service_configure(service, &list);
}

static void reload(struct service *service) {
    if (!service->file) {
        note_store_change(service);
        FOR_EACH_MODEL(model, service) {
            struct model_options options = model->options;
            model_configure(model, &options, &model->remote);
        }
    } else if (reread_file(service) < 0) {
        AUTO_FREE char *text = text_format("%s; keeping the models as they were", failure_text());
        print_error(text);
    } else if (!output_is_json()) {
        print_line("Reread %s", service->file);
        (void)fflush(stdout);
    }
}

static void stop(struct service *service) {
    stop_making(service);
    service->give_up_ns = 0;
    FOR_EACH_MODEL(model, service) {
        model_stop(model, service->is_stopping ? 0 : model->options.timeout_ns);
        service->give_up_ns = MAX(
            service->give_up_ns, model->stop_by_ns + MAX(model->options.timeout_ns, ENDING_MIN_NS));
    }
    service->is_stopping = true;
    systemd_notify("STOPPING=1");
}

static void on_signal(void *owner, struct watch *signals) {
    struct service *service = owner;
    int signal = loop_take_signal(signals);
    while (signal == SIGCHLD && waitpid(-1, NULL, WNOHANG) > 0)
        continue;
    if (signal == SIGHUP && !service->is_stopping)
        reload(service);
    if (signal == SIGTERM || signal == SIGINT)
        stop(service);
    if (signal != SIGCHLD)
        timer_set(&service->timer, 0);
}

/* With one model and no dump there is nothing to serve, and its supervisor should know. */
static void note_making(struct service *service, int result) {
    struct model *model = service->making;
    bool has_checked = !service->maker_slot;
    stop_making(service);
    if (result == 0) {
        if (!has_checked)
            model_say(model, "Made a dump");
        note_store_change(service);
        model_note_dump(model, DUMP_SOUND);
    } else if (has_checked && result == -OUTCOME_MISSING) {
        model_say(model, "Making a dump: %s", failure_text());
        model_note_dump(model, DUMP_STALE);
    } else if (!service->is_ready && !service->site.has_many) {
        service->outcome = child_outcome(fail(-result, "cannot make a dump: %s", failure_text()));
        stop(service);
    } else {
        failure_set("cannot make a dump: %s", failure_text());
        model_note_dump(model, DUMP_FAILED);
    }
}

static void on_maker(void *owner, struct watch *channel) {
    (void)channel;
    struct service *service = owner;
    struct child_outcome outcome;
    note_making(service, child_read_outcome(&service->maker, &outcome, sizeof outcome, NULL));
}

/* Checks are quick, so they come first. Then come those for which clients wait. */
static int urgency(const struct model *model) {
    if (model->stop_by_ns ||
        (model->dump_state != DUMP_UNCHECKED && model->dump_state != DUMP_STALE))
        return 0;
    return 1 + 2 * (model->dump_state == DUMP_UNCHECKED) + !!model->proxy.counts[PLACE_WAITING];
}

static int start_making(struct service *service) {
    bool only_checks = service->making->dump_state == DUMP_UNCHECKED;
    if (!only_checks)
        TRY(member_table_take_slot(&service->maker_slot));
    struct dump_order order = {&service->site, &service->making->options, service->maker_slot};
    return child_start(&service->maker, only_checks ? dump_maker_check : dump_maker_make, &order);
}

static void make_next_dump(struct service *service) {
    FOR_EACH_MODEL(model, service)
    if (urgency(model) > (service->making ? urgency(service->making) : 0))
        service->making = model;
    int result = service->making ? start_making(service) : 0;
    if (result < 0) {
        note_making(service, result);
        timer_set(&service->timer, 0);
    } else if (!service->making && !service->is_ready && !service->is_stopping) {
        service->is_ready = true;
        systemd_notify("READY=1");
    }
}

/* Models are freed here, outside any timer, since theirs may be the next to ring. */
static void free_stopped_models(struct service *service) {
    for (struct model *next, *model = TAILQ_FIRST(&service->models); model; model = next) {
        next = TAILQ_NEXT(model, link);
        if (model_has_stopped(model)) {
            TAILQ_REMOVE(&service->models, model, link);
            model_free(model);
        }
    }
}

static void note_turn_due(void *owner) {
    struct service *service = owner;
    timer_stop(&service->timer);
    service->has_work = true;
}

int service_open(struct service *service) {
    TAILQ_INIT(&service->models);
    service->timer = (struct timer){.ring = note_turn_due, .owner = service};
    service->signals = (struct watch){-1, 0, on_signal, service, NULL};
    service->changes = (struct watch){-1, 0, on_changes, service, NULL};
    service->maker = child_new(on_maker, service, &service->timer);
    service->http_server = (struct http_server){
        .metrics = service_metrics, .health = service_health, .context = service};
    proxies_keep_descriptors(OWN_FDS);
    TRY(loop_open(&service->signals, true));
    /* So that a copy's init is collected once the child that restored it has ended. */
    if (prctl(PR_SET_CHILD_SUBREAPER, 1) < 0)
        return fail_errno(errno, "cannot adopt copies");
    int table;
    TRY(member_table_open_for_others(service->site.pool, &table));
    children_keep(table);
    service->changes.fd = inotify_init1(IN_CLOEXEC | IN_NONBLOCK);
    if (service->changes.fd >= 0)
        service->pool_watch = inotify_add_watch(
            service->changes.fd, short_text("/proc/self/fd/%d", table).text, IN_ATTRIB);
    if (service->changes.fd < 0 || service->pool_watch < 0)
        return fail_errno(errno, "cannot watch files; raise the limits in /proc/sys/fs/inotify");
    watch_for(&service->changes, EPOLLIN);
    return 0;
}

int service_run(struct service *service) {
    while (!service->is_stopping || !TAILQ_EMPTY(&service->models)) {
        if (service->is_stopping && monotonic_ns() > service->give_up_ns)
            return fail(OUTCOME_RETRY, "timed out: a copy was killed, but has not yet ended");
        loop_turn(service->is_stopping ? service->give_up_ns : NEVER);
        if (!service->has_work)
            continue;
        service->has_work = false;
        if (!service->making)
            make_next_dump(service);
        free_stopped_models(service);
    }
    int result = service->outcome.result;
    return result < 0 ? fail(-result, "%s", service->outcome.text) : 0;
}

void service_close(struct service *service) {
    stop_making(service);
    for (struct model *model; (model = TAILQ_FIRST(&service->models));) {
        TAILQ_REMOVE(&service->models, model, link);
        KEEPING_FAILURE(model_free(model));
    }
    http_server_close(&service->http_server);
    json_decref(service->defaults);
}
