/* Which dump a model serves: follows its name, lets a new dump take over once a copy of it has
 * passed its trial, and goes back if that fails. */
#pragma once

#include "tools/snapctl/serve/replica.h"

struct model;

struct backoff {
    uint64_t pause_ns, until_ns;
};

struct rollout {
    struct version named;      /* what the model's name means */
    struct version rejected;   /* the last that could not take over */
    bool is_rejection_passing; /* the old copy may have been in its way */
    unsigned trial_count;
    struct backoff trials;
    struct version fallback;    /* the one before the current, */
    uint64_t fallback_until_ns; /* which is NEVER until that has replied */
};

/* A name that has been removed, or a store that cannot be read, changes nothing. */
int rollout_look_up_name(struct model *model);

/* For a model without a process: looks again, at its name and at a rejection that may have passed.
 */
void rollout_look_afresh(struct model *model);

/* When a copy of the named dump is to be tried, or NEVER. */
uint64_t rollout_trial_ns(const struct model *model);
void rollout_note_failed_trial(struct model *model, const struct version *version, int result);

void rollout_note_restore(struct model *model, struct replica *replica);
void rollout_note_reply(struct model *model);

/* For a copy that has failed. Returns whether its dump was new, so that the old one is back. */
bool rollout_fall_back(struct model *model, const struct replica *replica, int result);
