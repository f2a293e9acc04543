#include "tools/snapctl/client/ranks_stop.h"

#include "tools/snapctl/base/output.h"

#define FIRST_WAIT_MS 2
#define LAUNCHES_MAX 64

struct pace {
    uint64_t launches, most_launches, wait_ms;
};

static bool is_stopped(const struct member *member) {
    return member->fd < 0 || member->reached == STEP_STOP;
}

static int stop_the_rest(struct job *job, uint64_t wait_ms) {
    for (struct member *member = job->members; member < job_end(job); member++)
        if (!is_stopped(member))
            job_post(job, member, STEP_STOP, wait_ms);
    return job_await(job, STEP_STOP);
}

/* Each has been at rest since the last turn, and never all at once. The longer wait is for work
 * that was merely slow. */
static bool have_turned(const struct job *job, bool *has_rested) {
    bool all = true;
    for (size_t i = 0; i < job->count; i++)
        all &= has_rested[i] |= is_stopped(&job->members[i]);
    for (size_t i = 0; all && i < job->count; i++)
        has_rested[i] = is_stopped(&job->members[i]);
    return all;
}

static int advance(struct job *job, struct pace *pace) {
    bool any = false;
    for (const struct member *member = job->members; member < job_end(job); member++)
        any |= member->fd >= 0 && is_stopped(member);
    if (!any)
        return 0;
    job->request.saving.launches = pace->launches;
    int result = job_step(job, NULL, STEP_RELEASE, pace->wait_ms);
    job->request.saving.launches = 0;
    pace->launches = MIN(2 * pace->launches, pace->most_launches);
    return result;
}

int ranks_stop(struct job *job, uint64_t timeout_ms) {
    uint64_t halfway_ns = monotonic_ns() + timeout_ms / 2 * NS_PER_MS;
    struct pace pace = {1, LAUNCHES_MAX, FIRST_WAIT_MS};
    AUTO_FREE bool *has_rested = allocate(job->count, sizeof *has_rested);
    for (;;) {
        int result = stop_the_rest(job, pace.wait_ms);
        if (result != -OUTCOME_RETRY)
            return result;
        /* Processes that do not wait for each other would only take turns at being busy. */
        if (monotonic_ns() >= halfway_ns)
            return stop_the_rest(job, timeout_ms / 2);
        if (have_turned(job, has_rested))
            pace = (struct pace){1, MAX(pace.most_launches / 4, 1), 2 * pace.wait_ms};
        TRY(advance(job, &pace));
    }
}
