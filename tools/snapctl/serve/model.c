#include "tools/snapctl/serve/model.h"

#include "tools/snapctl/base/output.h"
#include "tools/snapctl/serve/prometheus.h"

#define RETRY_PAUSE_MIN_NS (250 * NS_PER_MS)
#define RETRY_PAUSE_MAX_NS (16 * NS_PER_S)
#define HOST_ROOM_PAUSE_NS (20 * NS_PER_MS)
#define CROWDED_NS (250 * NS_PER_MS) /* a shorter burst is over before another copy could help */
#define TRIALS_MAX 3                 /* of a new dump that meets a shortage */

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

__attribute__((format(printf, 2, 3))) static void warn(const struct model *model,
                                                       const char *format, ...) {
    AUTO_FREE char *text = TEXT_OF_ARGUMENTS(format);
    AUTO_FREE char *line = with_name(model, text);
    print_warning("%s", line);
}

static void back_off(struct backoff *backoff) {
    backoff->pause_ns = MIN(MAX(backoff->pause_ns * 2, RETRY_PAUSE_MIN_NS), RETRY_PAUSE_MAX_NS);
    backoff->until_ns = monotonic_ns() + backoff->pause_ns;
}

/* A shortage may pass, so for that the clients wait on, within --timeout. */
static void note_failure(struct model *model, int result) {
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

static void make_current(struct model *model, struct version version) {
    model->current = version;
    model->fallback = (struct version){0};
    COPY_TEXT(model->id, version.id);
}

static void ask_for_dump(struct model *model, enum dump_state state) {
    model->dump_state = state;
    timer_set(model->service_timer, 0);
}

/* A name that has been removed, or a store that cannot be read, changes nothing. */
static int look_up_name(struct model *model) {
    struct version named;
    model->seen_changes = model->owner.site->store_changes;
    if (model->dump_state != DUMP_SOUND)
        return 0;
    TRY(version_find(model->owner.site, model->options.dump, &model->remote, &named));
    named.edition = model->edition;
    if (!version_is(&named, &model->named)) {
        model->rejected = (struct version){0};
        model->trials = (struct backoff){0};
        model->trial_count = 0;
    }
    model->named = named;
    if (!*model->current.id || version_is(&named, &model->current))
        model->current = named;
    if (!*model->id)
        COPY_TEXT(model->id, named.id);
    return 0;
}

static bool is_rolling_out(const struct model *model) {
    return !model->stop_by_ns && *model->named.id && !version_is(&model->named, &model->current) &&
           !version_is(&model->named, &model->rejected);
}

static void reject(struct model *model, const struct version *version, int result) {
    model->rejected = *version;
    model->is_rejection_passing = result == -OUTCOME_REFUSED || result == -OUTCOME_RETRY;
    model->counts.failed_rollouts++;
    (void)snprintf(model->error, sizeof model->error, "snapshot %s cannot take over: %.900s",
                   version->id, failure_text());
    warn(model, "%s; staying with %s", model->error, model->current.id);
}

static void note_failure_to_come(struct model *model, const struct replica_order *order,
                                 int result) {
    if (order->room.is_extra) {
        if (result != -OUTCOME_RETRY)
            warn(model, "cannot add a copy: %s", failure_text());
        back_off(&model->growth);
    } else if (version_is(&order->version, &model->current)) {
        if (result != -OUTCOME_RETRY) /* it is no better than what it was preferred to */
            model->rejected = (struct version){0};
        note_failure(model, result);
        if (result != -OUTCOME_RETRY && model->options.command && model->dump_state == DUMP_SOUND)
            ask_for_dump(model, result == -OUTCOME_DAMAGED ? DUMP_STALE : DUMP_UNCHECKED);
    } else if (!version_is(&order->version, &model->named)) {
        return;
    } else if (result == -OUTCOME_RETRY && ++model->trial_count < TRIALS_MAX) {
        back_off(&model->trials);
    } else {
        reject(model, &order->version, result);
    }
}

static void note_restore(struct model *model, struct replica *replica) {
    struct version old = model->current;
    model->counts.restores++;
    model_say(model, "Restored snapshot %s as process %d in %s", replica->id, replica->pid,
              duration_text(monotonic_ns() - replica->move_began_ns).text);
    if (is_rolling_out(model) && version_is(&replica->order.version, &model->named)) {
        make_current(model, model->named);
        model->fallback = old;
        model->counts.rollouts++;
        model_say(model, "New requests go to snapshot %s, in place of %s", replica->id, old.id);
    }
    if (version_is(&replica->order.version, &model->current))
        COPY_TEXT(model->id, replica->id);
}

/* Returns whether a new dump has failed before its first reply, so that the old one is back. */
static bool falls_back(struct model *model, const struct replica *replica, int result) {
    if (!*model->fallback.id || replica->backend.has_replied ||
        !version_is(&replica->order.version, &model->current))
        return false;
    make_current(model, model->fallback);
    reject(model, &replica->order.version, result);
    return true;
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
            warn(model, "ending process %d, which cannot be resumed: %s", replica->pid,
                 failure_text());
        else
            note_failure_to_come(model, &replica->order, result);
        break;
    case REPLICA_TAKES_NO_CONNECTION:
        if (!falls_back(model, replica, result))
            note_failure(model, result);
        break;
    case REPLICA_CRASHED:
        model->counts.crashes++;
        COPY_TEXT(model->error, failure_text());
        if (!falls_back(model, replica, result))
            warn(model, "%s; the next request restores another copy", model->error);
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

/* What its copies come to, in one turn. All but the last three count only those that are current
 * and not retiring. */
struct census {
    unsigned count, running, coming;
    size_t load;
    bool has_room; /* one that runs would take another request */
    struct replica *suspended;
    uint64_t gpus;
    unsigned process_count;
    bool is_leaving, has_trial;
};

/* Also retires those that are of another version, or too many. */
static struct census take_census(struct model *model) {
    struct census census = {.load = model->proxy.counts[PLACE_WAITING]};
    FOR_EACH_REPLICA(it, model) {
        census.process_count += it->phase < REPLICA_TIDYING;
        census.is_leaving |= it->phase == REPLICA_ENDING;
        if (it->phase >= REPLICA_ENDING)
            continue;
        bool is_current = version_is(&it->order.version, &model->current);
        if (!is_current && it->phase == REPLICA_RESTORING) {
            census.has_trial = true;
            continue;
        }
        it->is_retiring |= !is_current || census.count == model->options.replicas;
        if (it->is_retiring)
            continue;
        if (it->backend.has_replied)
            model->fallback = (struct version){0};
        it->is_spare = census.count++ > 0;
        census.running += it->phase == REPLICA_RUNNING;
        census.coming += it->phase == REPLICA_RESTORING || it->phase == REPLICA_RESUMING;
        census.is_leaving |= it->phase == REPLICA_SUSPENDING;
        census.load += it->backend.load;
        census.has_room |=
            it->phase == REPLICA_RUNNING && it->backend.load < model->options.concurrency;
        census.gpus |= it->order.slot->gpus;
        if (it->phase == REPLICA_SUSPENDED && !census.suspended)
            census.suspended = it;
    }
    return census;
}

/* Each of those that follow returns when it next needs a turn. */

static uint64_t restore(struct model *model, const struct census *census, struct version version,
                        bool is_extra) {
    if (!version_is(&version, &model->measured) || !model->host_bytes)
        model->host_bytes = version_host_bytes(model->owner.site, &version);
    model->measured = version;
    if (!replicas_make_host_room(model->host_bytes, is_extra))
        return monotonic_ns() + HOST_ROOM_PAUSE_NS;
    bool is_on_trial = !version_is(&version, &model->current);
    struct replica *replica;
    struct replica_order order = {.version = version,
                                  .room = {.is_extra = is_extra,
                                           .is_retry = model->short_since_ns || model->trial_count,
                                           .sibling_gpus = is_extra ? census->gpus : 0},
                                  .is_on_trial = is_on_trial};
    int result = replica_start(&model->owner, order, model->host_bytes, &replica);
    if (result < 0)
        note_failure_to_come(model, &order, result);
    else
        TAILQ_INSERT_TAIL(&model->replicas, replica, link);
    return 0;
}

static uint64_t resume(struct model *model, struct replica *replica, bool is_extra) {
    int result = replica_resume(replica, is_extra);
    if (result < 0)
        note_failure_to_come(model, &replica->order, result);
    return 0;
}

/* A wake ends when a copy takes its first connection. */
static void note_wake(struct model *model) {
    if (!model->wanted_ns || model->proxy.joined_count == model->joined_before)
        return;
    uint64_t wake_ns = monotonic_ns() - model->wanted_ns;
    model->counts.wakes[prometheus_wake_bucket(wake_ns)]++;
    model->counts.wake_ns += wake_ns;
    model->wanted_ns = model->failed_ns = model->short_since_ns = 0;
    model->wakes = (struct backoff){0};
}

/* inotify tells nothing of what another host does to a shared store, so it looks here too. */
static void begin_wake(struct model *model, const struct census *census) {
    model->wanted_ns = monotonic_ns();
    model->joined_before = model->proxy.joined_count;
    if (census->process_count)
        return;
    if (model->is_rejection_passing)
        model->rejected = (struct version){0};
    version_forget_listing();
    if (look_up_name(model) == -OUTCOME_MISSING && model->options.command) {
        make_current(model, (struct version){0});
        model->named = model->current;
        ask_for_dump(model, DUMP_STALE);
    }
}

/* The old copy is not woken meanwhile, since the new one may need its room. */
static uint64_t roll_out(struct model *model, const struct census *census) {
    if (census->has_trial)
        return NEVER;
    FOR_EACH_REPLICA(it, model)
    replica_end_turn(it);
    return restore(model, census, model->named, false);
}

static bool is_trial_due(const struct model *model) {
    return is_rolling_out(model) && monotonic_ns() >= model->trials.until_ns;
}

static uint64_t await_dump(struct model *model) {
    if (model->dump_state == DUMP_SOUND) {
        note_failure(model, fail(OUTCOME_MISSING, "there is no dump of '%s'", model->options.dump));
        return 0;
    }
    if (model->dump_state == DUMP_FAILED)
        ask_for_dump(model, DUMP_UNCHECKED);
    return NEVER;
}

static uint64_t wake_if_wanted(struct model *model, const struct census *census) {
    uint64_t now_ns = monotonic_ns();
    if (!model->proxy.counts[PLACE_WAITING])
        return NEVER;
    if (!model->wanted_ns && !proxy_wants_program(&model->proxy))
        return now_ns + NS_PER_MS; /* nothing announces a first word */
    if (!model->wanted_ns)
        begin_wake(model, census);
    if (census->coming || census->is_leaving || census->has_trial)
        return NEVER;
    if (now_ns < model->wakes.until_ns)
        return model->wakes.until_ns;
    if (!*model->current.id)
        return await_dump(model);
    if (is_trial_due(model))
        return roll_out(model, census);
    return census->suspended ? resume(model, census->suspended, false)
                             : restore(model, census, model->current, false);
}

/* A load that comes and goes counts too, if it is there for over a fifth of the time. */
static uint64_t grow_if_crowded(struct model *model, const struct census *census) {
    uint64_t now_ns = monotonic_ns(), passed_ns = now_ns - model->weighed_ns;
    if (model->was_crowded)
        model->crowded_ns = MIN(model->crowded_ns + passed_ns, CROWDED_NS);
    else
        model->crowded_ns -= MIN(passed_ns / 4, model->crowded_ns);
    model->weighed_ns = now_ns;
    model->was_crowded = census->load > (size_t)census->running * model->options.concurrency &&
                         !census->has_room && !census->coming && !census->has_trial &&
                         !model->stop_by_ns &&
                         (census->suspended || census->count < model->options.replicas);
    if (!model->was_crowded)
        return NEVER;
    uint64_t due_ns = MAX(now_ns + CROWDED_NS - model->crowded_ns, model->growth.until_ns);
    if (now_ns < due_ns)
        return due_ns;
    model->crowded_ns = 0;
    return census->suspended ? resume(model, census->suspended, true)
                             : restore(model, census, model->current, true);
}

static uint64_t scale(struct model *model) {
    struct census census = take_census(model);
    if (!census.running) {
        model->was_crowded = false;
        return wake_if_wanted(model, &census);
    }
    if (is_trial_due(model))
        return roll_out(model, &census);
    uint64_t next_ns = grow_if_crowded(model, &census);
    return MIN(next_ns, is_rolling_out(model) ? model->trials.until_ns : NEVER);
}

/* A copy may have work of its own, which has made it wait for the GPU. */
static uint64_t advance_replica(struct model *model, struct replica *replica) {
    if (replica->phase != REPLICA_SUSPENDED || !replica->gpu_use.wants_gpu)
        return replica_advance(replica);
    return monotonic_ns() < model->wakes.until_ns ? model->wakes.until_ns
                                                  : resume(model, replica, false);
}

/* Its copies serve the clients that are left, and then finish their work. */
static uint64_t drain(struct model *model) {
    size_t left = proxy_drain(&model->proxy);
    bool is_late = monotonic_ns() >= model->stop_by_ns;
    if (is_late && left)
        warn(model, "stopping with %zu connection%s still open", left, left == 1 ? "" : "s");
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
        (void)look_up_name(model);
    (void)take_census(model); /* so that no request goes to a copy that has been replaced */
    for (struct replica *next, *it = TAILQ_FIRST(&model->replicas); it; it = next) {
        next = TAILQ_NEXT(it, link);
        due_ns = advance_replica(model, it);
        next_ns = MIN(next_ns, due_ns);
        if (it->phase == REPLICA_GONE) {
            TAILQ_REMOVE(&model->replicas, it, link);
            replica_free(it);
        }
    }
    uint64_t joined_count = model->proxy.joined_count;
    due_ns = proxy_advance(&model->proxy);
    next_ns = joined_count != model->proxy.joined_count ? 0 : MIN(next_ns, due_ns);
    note_wake(model);
    due_ns = scale(model);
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
    model->named = (struct version){0};
    model->dump_state = options->command ? DUMP_UNCHECKED : DUMP_SOUND;
    (void)look_up_name(model);
    timer_set(&model->timer, 0);
}

void model_note_dump(struct model *model, enum dump_state state) {
    model->dump_state = state;
    if (state == DUMP_SOUND) {
        (void)look_up_name(model);
        model->failed_ns = 0;
    } else if (state == DUMP_FAILED && *model->current.id) {
        COPY_TEXT(model->error, failure_text());
        model->counts.failed_rollouts++;
        model->dump_state = DUMP_SOUND; /* so that its name is still followed */
        warn(model, "%s; staying with %s", model->error, model->current.id);
    } else if (state == DUMP_FAILED) {
        note_failure(model, -OUTCOME_FAILED);
    }
    timer_set(&model->timer, 0);
}

void model_stop(struct model *model) {
    model->stop_by_ns = monotonic_ns() + (model->stop_by_ns ? 0 : model->options.timeout_ns);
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
