#include "tools/snapctl/serve/scaling.h"

#include "tools/snapctl/serve/prometheus.h"
#include "tools/snapctl/serve/replica_leaving.h"

#define HOST_ROOM_PAUSE_NS (20 * NS_PER_MS)
#define CROWDED_NS (250 * NS_PER_MS) /* a shorter burst is over before another copy could help */

static bool is_current(const struct model *model, const struct replica *replica) {
    return version_is(&replica->order.version, &model->current);
}

static bool is_on_trial(const struct model *model, const struct replica *replica) {
    return replica->phase == REPLICA_RESTORING && !is_current(model, replica);
}

void scaling_retire_surplus(struct model *model) {
    unsigned count = 0;
    FOR_EACH_REPLICA(it, model) {
        if (it->phase >= REPLICA_ENDING || is_on_trial(model, it))
            continue;
        it->is_retiring |= !is_current(model, it) || count == model->options.replicas;
        if (!it->is_retiring)
            it->is_spare = count++ > 0;
    }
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

static struct census take_census(const struct model *model) {
    struct census census = {.load = model->proxy.counts[PLACE_WAITING]};
    FOR_EACH_REPLICA(it, model) {
        census.process_count += it->phase < REPLICA_TIDYING;
        census.is_leaving |= it->phase == REPLICA_ENDING;
        census.has_trial |= is_on_trial(model, it);
        if (it->phase >= REPLICA_ENDING || it->is_retiring || !is_current(model, it))
            continue;
        census.count++;
        census.running += it->phase == REPLICA_RUNNING;
        census.coming += it->phase == REPLICA_RESTORING || it->phase == REPLICA_RESUMING;
        census.is_leaving |= it->phase == REPLICA_SUSPENDING || it->phase == REPLICA_RECOVERING;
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
    struct replica *replica;
    struct replica_order order = {
        .version = version,
        .room = {.is_extra = is_extra,
                 .is_retry = model->short_since_ns || model->rollout.trial_count,
                 .sibling_gpus = is_extra ? census->gpus : 0},
        .is_on_trial = !version_is(&version, &model->current)};
    int result = replica_start(&model->owner, order, model->host_bytes, &replica);
    if (result < 0)
        model_note_failure_to_come(model, &order, result);
    else
        TAILQ_INSERT_TAIL(&model->replicas, replica, link);
    return 0;
}

static uint64_t resume(struct model *model, struct replica *replica, bool is_extra) {
    int result = replica_resume(replica, is_extra);
    if (result < 0)
        model_note_failure_to_come(model, &replica->order, result);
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

static void begin_wake(struct model *model, const struct census *census) {
    model->wanted_ns = monotonic_ns();
    model->joined_before = model->proxy.joined_count;
    if (!census->process_count)
        rollout_look_afresh(model);
}

/* The old copy is not woken meanwhile, since the new one may need its room. */
static uint64_t roll_out(struct model *model, const struct census *census) {
    if (census->has_trial)
        return NEVER;
    FOR_EACH_REPLICA(it, model)
    replica_end_turn(it);
    return restore(model, census, model->rollout.named, false);
}

static uint64_t await_dump(struct model *model) {
    if (model->dump_state == DUMP_SOUND) {
        model_note_failure(model,
                           fail(OUTCOME_MISSING, "there is no dump of '%s'", model->options.dump));
        return 0;
    }
    if (model->dump_state == DUMP_FAILED)
        model_ask_for_dump(model, DUMP_UNCHECKED);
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
    if (now_ns >= rollout_trial_ns(model))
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

uint64_t scaling_advance(struct model *model) {
    note_wake(model);
    struct census census = take_census(model);
    if (!census.running) {
        model->was_crowded = false;
        return wake_if_wanted(model, &census);
    }
    if (monotonic_ns() >= rollout_trial_ns(model))
        return roll_out(model, &census);
    uint64_t next_ns = grow_if_crowded(model, &census);
    return MIN(next_ns, rollout_trial_ns(model));
}

uint64_t scaling_advance_replica(struct model *model, struct replica *replica) {
    if (replica->phase != REPLICA_SUSPENDED || !replica->gpu_use.wants_gpu)
        return replica_advance(replica);
    return monotonic_ns() < model->wakes.until_ns ? model->wakes.until_ns
                                                  : resume(model, replica, false);
}
