#include "tools/snapctl/serve/replica_work.h"

#include <unistd.h>

#include "common/pool/eviction.h"
#include "tools/snapctl/agent/client.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/client/operation.h"
#include "tools/snapctl/serve/served_port.h"

#define SUSPEND_TAG "suspended-by-serve-" /* and the pid of the copy's init */

struct restoring {
    const struct replica_order *order;
    struct copy copy;
    struct device_list devices;
    struct served_port port;
};

static uint64_t timeout_ms(const struct replica_order *order) {
    return order->options->timeout_ns / NS_PER_MS;
}

static int make_room_for_dump(struct loader_options *options, void *context) {
    struct restoring *restoring = context;
    TRY(room_make_for_dump(&restoring->order->room, options, &restoring->devices));
    if (*restoring->devices.text)
        options->device = restoring->devices.text;
    return 0;
}

/* CRIU goes ahead while room is made, unless that may take long: the copy's clocks run from then
 * on, so its timeouts would pass before it had run. */
static int accept_dump(struct loader_options *options, void *context) {
    struct restoring *restoring = context;
    const struct replica_order *order = restoring->order;
    struct served_port *port = &restoring->port;
    TRY(served_port_choose(options->metadata, order->options, port));
    options->ports = port->requests;
    options->port_count = *port->name ? 2 : 1;
    if (!room_is_near(&order->room))
        return make_room_for_dump(options, restoring);
    options->make_room = make_room_for_dump;
    options->context = restoring;
    return 0;
}

static int restore(struct restoring *restoring) {
    const struct replica_order *order = restoring->order;
    const struct model_options *model = order->options;
    const char *store = order->site->store;
    struct copy *copy = &restoring->copy;
    struct version stored = order->version;
    AUTO_FREE const char **values = texts_of(model->values, 0);
    struct loader_options options = {.device = model->device,
                                     .values = values,
                                     .value_count = json_array_size(model->values),
                                     .timeout_ms = timeout_ms(order),
                                     .reading = model->reading,
                                     .is_new_instance = true};
    if (order->version.is_remote) {
        copy->source = &order->site->stream->source;
        int result = restore_copy(store, order->version.id, options, true, copy);
        if (result == 0)
            return 0;
        /* Now, since serve kills us once it hears of a failure. */
        KEEPING_FAILURE(copy->source->finish(copy->source));
        copy->source = NULL;
        bool has_other;
        KEEPING_FAILURE(
            has_other = version_find(order->site, model->dump, &(struct version){0}, &stored) == 0);
        if (!has_other || *copy->info.id) /* which is set once the remote has answered */
            return result;
        print_warning("going on without the remote: %s", failure_text());
    }
    return restore_program(store, stored.id, options, true, copy);
}

static int restore_and_try(struct restoring *restoring, struct replica_reply *reply) {
    const struct replica_order *order = restoring->order;
    TRY(restore(restoring));
    struct gpus gpus;
    if (gpus_read(&gpus) == 0 && gpus.count == 1)
        reply->lone_gpu_bytes = gpus.items->bytes;
    served_port_find(&restoring->port, &restoring->copy.listeners, order->options, &reply->to);
    return order->is_on_trial ? served_port_try(&restoring->copy, &reply->to, order->options) : 0;
}

void replica_work_restore(void *context) {
    const struct replica_order *order = context;
    struct restoring restoring = {.order = order, .copy = COPY_INIT};
    struct copy *copy = &restoring.copy;
    struct replica_reply reply = {0};
    copy->accept = accept_dump;
    copy->context = &restoring;
    member_table_act_for(order->slot);
    int result = restore_and_try(&restoring, &reply);
    if (result < 0)
        KEEPING_FAILURE(init_close(&copy->init)); /* so that its memory is free for the next */
    reply.outcome = child_outcome(result);
    reply.init = copy->init.pid;
    reply.pid = copy->pid;
    reply.device_bytes = copy->info.device_bytes;
    reply.context_bytes =
        copy->info.needed_bytes - MIN(copy->info.device_bytes, copy->info.needed_bytes);
    COPY_TEXT(reply.id, copy->info.id);
    struct fd_list fd_list = {{copy->init.socket, pid_open(copy->init.pid)}, result ? 0 : 2};
    child_reply(&reply, sizeof reply, &fd_list);
    if (copy->source)
        copy->source->finish(copy->source);
}

/* The store of its dump has nearly all of its memory already. It must not wake on use, or it
 * would take back the room that it has just made. */
static int suspend(const struct replica_order *order) {
    AUTO_JOB struct job job = job_new(timeout_ms(order));
    TRY(job_add_tree(&job, order->init));
    if (job.members->process.uid != geteuid())
        return REPLICA_HAS_NO_STORE;
    COPY_TEXT(job.request.store, order->site->own_store);
    (void)snprintf(job.request.tag, sizeof job.request.tag, SUSPEND_TAG "%d", order->init);
    return operation_run(&job, OPERATION_SUSPEND);
}

void replica_work_suspend(void *order) {
    child_reply_outcome(suspend(order));
}

/* The first step of a resume tells what it needs, and the hang-up undoes that. A program that is in
 * the pool itself makes its own room, and must not wait behind its stand-in. */
static int make_room_to_resume(const struct replica_order *order) {
    AUTO_JOB struct job job = job_new(timeout_ms(order));
    TRY(job_add_tree(&job, order->init));
    TRY(job_ask_status(&job));
    const struct member *first = job.members;
    if (*order->site->pool && first->process.uid == geteuid() &&
        strcmp(first->reply.status.pool, order->site->pool) == 0)
        return 0;
    job.request.operation = OPERATION_RESUME;
    job.request.saving.only_looks = true;
    int result = job_step(&job, NULL, STEP_BEGIN, job.timeout_ms);
    job_abandon(&job);
    TRY(result);
    return room_make_for_job(&order->room, &job, order->context_bytes);
}

static int run_resume(const struct replica_order *order) {
    AUTO_JOB struct job job = job_new(timeout_ms(order));
    TRY(job_add_tree(&job, order->init));
    return operation_run(&job, OPERATION_RESUME);
}

void replica_work_resume(void *context) {
    const struct replica_order *order = context;
    member_table_act_for(order->slot);
    int result = make_room_to_resume(order);
    child_reply_outcome(result < 0 ? result : run_resume(order));
}

static bool lacks_gpu(const struct replica_order *order) {
    AUTO_JOB struct job job = job_new(timeout_ms(order));
    if (job_add_tree(&job, order->init) < 0 || job_ask_status(&job) < 0)
        return false;
    for (const struct member *member = job.members; member < job_end(&job); member++)
        if (strcmp(member->reply.status.state, "suspended") == 0 ||
            strcmp(member->reply.status.state, "lost") == 0)
            return true;
    return false;
}

/* What kept it from being suspended, such as a long dump, may fail the resume too. */
void replica_work_recover(void *order) {
    int result = run_resume(order);
    KEEPING_FAILURE(result = result < 0 && lacks_gpu(order) ? result : 0);
    child_reply_outcome(result);
}

/* Also what the copies of a serve that was killed have left. A live copy pins its snapshot. */
static int tidy(const struct replica_order *order) {
    CLEANUP(store_close_pointed) struct store *store = NULL;
    AUTO_FREE struct snapshot_info *infos = NULL;
    size_t count;
    TRY(store_open(order->site->own_store, STORE_WRITE, &store));
    TRY(store_list(store, NULL, NULL, &infos, &count));
    for (const struct snapshot_info *info = infos; info < infos + count; info++) {
        if (!info->for_suspend || !text_starts_with(info->tag, SUSPEND_TAG))
            continue;
        pid_t init = (pid_t)strtol(info->tag + strlen(SUSPEND_TAG), NULL, 10);
        if (init == order->init || process_read(init, &(struct process){0}) < 0)
            (void)store_forget(store, info->id);
    }
    return store_gc(store);
}

void replica_work_tidy(void *order) {
    child_reply_outcome(tidy(order));
}
