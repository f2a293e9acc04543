#include "tools/snapctl/serve/model.h"

#define TRIALS_MAX 3 /* of a new dump that meets a shortage */

/* From a new dump's first reply. A server may answer with errors for a while before it exits. */
#define FALLBACK_NS (10 * NS_PER_S)

static void make_current(struct model *model, struct version version) {
    model->current = version;
    model->rollout.fallback_until_ns = 0;
    COPY_TEXT(model->id, version.id);
}

int rollout_look_up_name(struct model *model) {
    struct rollout *rollout = &model->rollout;
    struct version named;
    model->seen_changes = model->owner.site->store_changes;
    if (model->dump_state != DUMP_SOUND)
        return 0;
    TRY(version_find(model->owner.site, model->options.dump, &model->remote, &named));
    named.edition = model->edition;
    if (!version_is(&named, &rollout->named)) {
        rollout->rejected = (struct version){0};
        rollout->trials = (struct backoff){0};
        rollout->trial_count = 0;
    }
    rollout->named = named;
    if (!*model->current.id || version_is(&named, &model->current))
        model->current = named;
    if (!*model->id)
        COPY_TEXT(model->id, named.id);
    return 0;
}

/* inotify tells nothing of what another host does to a shared store. */
void rollout_look_afresh(struct model *model) {
    if (model->rollout.is_rejection_passing)
        model->rollout.rejected = (struct version){0};
    version_forget_listing();
    if (rollout_look_up_name(model) == -OUTCOME_MISSING && model->options.command) {
        make_current(model, (struct version){0});
        model->rollout.named = model->current;
        model_ask_for_dump(model, DUMP_STALE);
    }
}

static bool is_under_way(const struct model *model) {
    const struct version *named = &model->rollout.named;
    return !model->stop_by_ns && *named->id && !version_is(named, &model->current) &&
           !version_is(named, &model->rollout.rejected);
}

uint64_t rollout_trial_ns(const struct model *model) {
    return is_under_way(model) ? model->rollout.trials.until_ns : NEVER;
}

static void reject(struct model *model, const struct version *version, int result) {
    model->rollout.rejected = *version;
    model->rollout.is_rejection_passing = result == -OUTCOME_REFUSED || result == -OUTCOME_RETRY;
    model->counts.failed_rollouts++;
    (void)snprintf(model->error, sizeof model->error, "snapshot %s cannot take over: %.900s",
                   version->id, failure_text());
    model_warn(model, "%s; staying with %s", model->error, model->current.id);
}

void rollout_note_failed_trial(struct model *model, const struct version *version, int result) {
    struct rollout *rollout = &model->rollout;
    if (!version_is(version, &rollout->named))
        return;
    if (result == -OUTCOME_RETRY && ++rollout->trial_count < TRIALS_MAX)
        back_off(&rollout->trials);
    else
        reject(model, version, result);
}

void rollout_note_restore(struct model *model, struct replica *replica) {
    struct rollout *rollout = &model->rollout;
    if (!is_under_way(model) || !version_is(&replica->order.version, &rollout->named))
        return;
    rollout->fallback = model->current;
    make_current(model, rollout->named);
    rollout->fallback_until_ns = NEVER;
    rollout->trial_count = 0;
    replica->backend.is_untried = true;
    model->counts.rollouts++;
    model_say(model, "New requests go to snapshot %s, in place of %s", replica->id,
              rollout->fallback.id);
}

void rollout_note_reply(struct model *model) {
    if (model->rollout.fallback_until_ns == NEVER)
        model->rollout.fallback_until_ns = monotonic_ns() + FALLBACK_NS;
}

bool rollout_fall_back(struct model *model, const struct replica *replica, int result) {
    if (monotonic_ns() >= model->rollout.fallback_until_ns ||
        !version_is(&replica->order.version, &model->current))
        return false;
    make_current(model, model->rollout.fallback);
    reject(model, &replica->order.version, result);
    return true;
}
