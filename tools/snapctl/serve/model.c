#include "tools/snapctl/serve/model.h"

#include "tools/snapctl/base/output.h"
#include "tools/snapctl/serve/scaling.h"

#define RETRY_PAUSE_MIN_NS (250 * NS_PER_MS)
#define RETRY_PAUSE_MAX_NS (16 * NS_PER_S)

static char *with_name(const struct model *model, const char *text) {
    bool has_many = model->owner.site->has_many;
    return text_format("%s%s%s", has_many ? model->options.name : "", has_many ? ": " : "", text);
}

void model_say(const struct model *model, const char *format, ...) {
    if (output_is_json())
        return;
    AUTO_FREE char *text = TEXT_OF_ARGUMENTS(format);
    AUTO_FREE char *line = with_name(model, text);
    print_line("%s", line);
    (void)fflush(stdout);
}

void model_warn(const struct model *model, const char *format, ...) {
    AUTO_FREE char *text = TEXT_OF_ARGUMENTS(format);
    AUTO_FREE char *line = with_name(model, text);
    print_warning("%s", line);
}

void back_off(struct backoff *backoff) {
    backoff->pause_ns = MIN(MAX(backoff->pause_ns * 2, RETRY_PAUSE_MIN_NS), RETRY_PAUSE_MAX_NS);
    backoff->until_ns = monotonic_ns() + backoff->pause_ns;
}

void model_note_failure(struct model *model, int result) {
    model->failed_ns = monotonic_ns();
    model->short_since_ns = model->short_since_ns ?: model->failed_ns;
    model->counts.failures++;
    back_off(&model->wakes);
    COPY_TEXT(model->error, failure_text());
    AUTO_FREE char *line = with_name(model, model->error);
    print_error(line);
    if (result == -OUTCOME_RETRY &&
        model->wakes.until_ns < model->short_since_ns + model->options.timeout_ns)
        return;
    proxy_drop_queue(&model->proxy);
    model->wanted_ns = model->short_since_ns = 0;
}

void model_ask_for_dump(struct model *model, enum dump_state state) {
    model->dump_state = state;
    timer_set(model->service_timer, 0);
}

void model_note_failure_to_come(struct model *model, const struct replica_order *order,
                                int result) {
    if (order->room.is_extra) {
        if (result != -OUTCOME_RETRY)
            model_warn(model, "cannot add a copy: %s", failure_text());
        back_off(&model->growth);
    } else if (version_is(&order->version, &model->current)) {
        if (result != -OUTCOME_RETRY) /* it is no better than what it was preferred to */
            model->rollout.rejected = (struct version){0};
        model_note_failure(model, result);
        if (result != -OUTCOME_RETRY && model->options.command && model->dump_state == DUMP_SOUND)
            model_ask_for_dump(model, result == -OUTCOME_DAMAGED ? DUMP_STALE : DUMP_UNCHECKED);
    } else {
        rollout_note_failed_trial(model, &order->version, result);
    }
}

static void note_restore(struct model *model, struct replica *replica) {
    model->counts.restores++;
    model_say(model, "Restored snapshot %s as process %d in %s", replica->id, replica->pid,
              duration_text(monotonic_ns() - replica->move_began_ns).text);
    rollout_note_restore(model, replica);
    if (version_is(&replica->order.version, &model->current))
        COPY_TEXT(model->id, replica->id);
}

/* One that ends before it has taken the clients that it came for would be restored without end. */
static void note_crash(struct model *model, const struct replica *replica, int result) {
    model->counts.crashes++;
    COPY_TEXT(model->error, failure_text());
    if (rollout_fall_back(model, replica, result))
        return;
    if (model->wanted_ns && !replica->backend.joined_ns && !replica->is_retiring)
        model_note_failure(model, result);
    else
        model_warn(model, "%s; the next request restores another copy", model->error);
}

static void hear(void *context, struct replica *replica, enum replica_event event, int result) {
    struct model *model = context;
    struct short_text quiet = duration_text(monotonic_ns() - replica->backend.moved_ns);
    switch (event) {
    case REPLICA_RESTORED:
        note_restore(model, replica);
        break;
    case REPLICA_RESUMED:
        model->counts.resumes++;
        model_say(model, "Resumed process %d in %s", replica->pid,
                  duration_text(monotonic_ns() - replica->move_began_ns).text);
        break;
    case REPLICA_FAILED_TO_COME:
        /* A restore will do for the clients, in place of a resume. */
        if (replica->pid && replica->phase == REPLICA_ENDING)
            model_warn(model, "ending process %d, which cannot be resumed: %s", replica->pid,
                       failure_text());
        else
            model_note_failure_to_come(model, &replica->order, result);
        break;
    case REPLICA_TAKES_NO_CONNECTION:
        if (!rollout_fall_back(model, replica, result))
            model_note_failure(model, result);
        break;
    case REPLICA_CRASHED:
        note_crash(model, replica, result);
        break;
    case REPLICA_EVICTED:
        model->counts.evictions++;
        model_say(model, "Suspended process %d, to make room", replica->pid);
        break;
    case REPLICA_FELL_ASLEEP:
        model->counts.idle_suspends++;
        model_say(model, "Suspended process %d, after %s without traffic", replica->pid,
                  quiet.text);
        break;
    case REPLICA_ENDED_IDLE:
        model->counts.idle_stops++;
        model_say(model, "Ending process %d, after %s without traffic", replica->pid, quiet.text);
        break;
    }
    if ((event == REPLICA_RESTORED || event == REPLICA_RESUMED) && replica->order.room.is_extra)
        model->growth = (struct backoff){0};
}

/* Its copies serve the clients that are left, and then finish their work. */
static uint64_t drain(struct model *model) {
    size_t left = proxy_drain(&model->proxy);
    bool is_late = monotonic_ns() >= model->stop_by_ns;
    if (is_late && left)
        model_warn(model, "stopping with %zu connection%s still open", left, left == 1 ? "" : "s");
    if (is_late)
        proxy_close(&model->proxy);
    FOR_EACH_REPLICA(it, model) {
        it->is_retiring |= !left;
        it->is_stopping = true;
        if (is_late || (!left && it->phase == REPLICA_RESTORING))
            replica_end(it);
    }
    return is_late ? NEVER : model->stop_by_ns;
}

static void take_turn(void *owner) {
    struct model *model = owner;
    uint64_t next_ns = model->stop_by_ns ? drain(model) : NEVER, due_ns;
    if (!TAILQ_EMPTY(&model->replicas) && model->seen_changes != model->owner.site->store_changes)
        (void)rollout_look_up_name(model);
    scaling_retire_surplus(model); /* so that no request goes to a copy that has been replaced */
    for (struct replica *next, *it = TAILQ_FIRST(&model->replicas); it; it = next) {
        next = TAILQ_NEXT(it, link);
        due_ns = scaling_advance_replica(model, it);
        next_ns = MIN(next_ns, due_ns);
        if (it->phase == REPLICA_GONE) {
            TAILQ_REMOVE(&model->replicas, it, link);
            replica_free(it);
        }
    }
    uint64_t joined_count = model->proxy.joined_count;
    due_ns = proxy_advance(&model->proxy);
    next_ns = joined_count != model->proxy.joined_count ? 0 : MIN(next_ns, due_ns);
    FOR_EACH_REPLICA(it, model)
    if (it->backend.has_replied && version_is(&it->order.version, &model->current))
        rollout_note_reply(model);
    due_ns = scaling_advance(model);
    next_ns = MIN(next_ns, due_ns);
    if (next_ns == NEVER && TAILQ_EMPTY(&model->replicas))
        timer_stop(&model->timer);
    else
        timer_set(&model->timer, next_ns);
    if (model_has_stopped(model))
        timer_set(model->service_timer, 0);
}

struct model *model_new(const struct site *site, struct timer *service_timer) {
    struct model *model = allocate(1, sizeof *model);
    model->owner = (struct replica_owner){site, &model->options, &model->proxy, hear, model};
    model->timer = (struct timer){.ring = take_turn, .owner = model};
    model->service_timer = service_timer;
    proxy_open(&model->proxy, &model->timer);
    TAILQ_INIT(&model->replicas);
    return model;
}

static bool differ(const json_t *first, const json_t *second, const char *key) {
    const json_t *old = json_object_get(first, key), *new = json_object_get(second, key);
    return old != new && !json_equal(old, new);
}

void model_configure(struct model *model, const struct model_options *options,
                     const struct version *remote) {
    AUTO_JSON json_t *old = model->options.settings;
    json_t *new = json_incref(options->settings);
    model->edition +=
        differ(old, new, "set") || differ(old, new, "device") || differ(old, new, "to");
    model->options = *options;
    model->proxy.queue_max = options->queue_max;
    model->proxy.concurrency = options->concurrency;
    model->remote = *remote;
    model->rollout.named = (struct version){0};
    model->dump_state = options->command ? DUMP_UNCHECKED : DUMP_SOUND;
    (void)rollout_look_up_name(model);
    timer_set(&model->timer, 0);
}

void model_note_dump(struct model *model, enum dump_state state) {
    model->dump_state = state;
    if (state == DUMP_SOUND) {
        (void)rollout_look_up_name(model);
        model->failed_ns = 0;
    } else if (state == DUMP_FAILED && *model->current.id) {
        COPY_TEXT(model->error, failure_text());
        model->counts.failed_rollouts++;
        model->dump_state = DUMP_SOUND; /* so that its name is still followed */
        model_warn(model, "%s; staying with %s", model->error, model->current.id);
    } else if (state == DUMP_FAILED) {
        model_note_failure(model, -OUTCOME_FAILED);
    }
    timer_set(&model->timer, 0);
}

void model_stop(struct model *model, uint64_t grace_ns) {
    uint64_t end_ns = monotonic_ns() + grace_ns;
    model->stop_by_ns = MIN(model->stop_by_ns ?: NEVER, end_ns);
    proxy_stop_listening(&model->proxy);
    if (!*model->current.id)
        proxy_drop_queue(&model->proxy);
    timer_set(&model->timer, 0);
}

bool model_has_stopped(const struct model *model) {
    const size_t *counts = model->proxy.counts;
    return model->stop_by_ns && TAILQ_EMPTY(&model->replicas) && !counts[PLACE_WAITING] &&
           !counts[PLACE_PASSING];
}

void model_free(struct model *model) {
    proxy_close(&model->proxy);
    timer_stop(&model->timer);
    for (struct replica *next, *it = TAILQ_FIRST(&model->replicas); it; it = next) {
        next = TAILQ_NEXT(it, link);
        replica_end(it);
        replica_free(it);
    }
    json_decref(model->options.settings);
    free(model);
}
