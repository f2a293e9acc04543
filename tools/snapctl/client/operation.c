#include "tools/snapctl/client/operation.h"

#include <string.h>

#include "tools/snapctl/base/output.h"
#include "tools/snapctl/client/reservation.h"

#define ATTEMPTS_PER_ROUND 10
#define SHORT_SLICE_MS 80

static int step_all(struct job *job, enum step step) {
    return job_step(job, NULL, step, job_left_ms(job));
}

static bool have_gpu_in_common(const struct report *a, const struct report *b) {
    for (size_t i = 0; i < a->gpu_need_count; i++)
        for (size_t k = 0; k < b->gpu_need_count; k++)
            if (memcmp(&a->gpu_needs[i].gpu, &b->gpu_needs[k].gpu, sizeof(struct gpu_uuid)) == 0)
                return true;
    return false;
}

/* One at a time and in pid order, so that two clients never each hold what the other awaits. */
int operation_begin(struct job *job, enum operation operation) {
    job->request.operation = operation;
    job->request.saving.has_peers = job->count > 1;
    for (struct member *member = job->members; member < job_end(job); member++) {
        TRY(job_step(job, member, STEP_BEGIN, job_left_ms(job)));
        if (member->reply.report.already)
            close_pointed(&member->fd);
        for (const struct member *other = job->members; other < member; other++)
            if (have_gpu_in_common(&member->reply.report, &other->reply.report))
                job->request.saving.shares_gpu = true;
    }
    return 0;
}

/* Ranks drain only if they are stopped having queued the same collectives. That takes luck and not
 * time, so a job gets several short attempts after each longer one. */
static uint64_t slice_ms_of(const struct job *job, unsigned attempt) {
    if (job->count == 1)
        return control_stop_slice_ms(attempt);
    return attempt % ATTEMPTS_PER_ROUND ? SHORT_SLICE_MS
                                        : control_stop_slice_ms(attempt / ATTEMPTS_PER_ROUND);
}

static int stop(struct job *job) {
    for (unsigned attempt = 0;; attempt++) {
        uint64_t slice_ms = slice_ms_of(job, attempt), left_ms = job_left_ms(job);
        int result = job_step(job, NULL, STEP_STOP, MIN(slice_ms, left_ms));
        if (result != -OUTCOME_RETRY || job_left_ms(job) <= CONTROL_STOP_PAUSE_MS)
            return result;
        TRY(step_all(job, STEP_RELEASE));
        sleep_ns(CONTROL_STOP_PAUSE_MS * NS_PER_MS);
    }
}

static int snapshot(struct job *job) {
    TRY(stop(job));
    TRY(step_all(job, STEP_SAVE));
    TRY(step_all(job, STEP_RELEASE));
    return step_all(job, STEP_PUBLISH);
}

/* A transfer is not waiting, so its time does not count against the deadline. */
static int precopy(struct job *job) {
    uint64_t start_ns = monotonic_ns();
    int result = step_all(job, STEP_PRECOPY);
    job->deadline_ns += monotonic_ns() - start_ns;
    return result;
}

int operation_save_and_tear_down(struct job *job) {
    TRY(precopy(job));
    TRY(stop(job));
    TRY(step_all(job, STEP_SAVE));
    TRY(step_all(job, STEP_PUBLISH));
    return step_all(job, STEP_TEAR_DOWN);
}

static int resume(struct job *job) {
    TRY(reservation_check(job));
    int result = step_all(job, STEP_LOAD);
    if (result == 0)
        return step_all(job, STEP_RELEASE);

    /* A hang-up would let those that did load run. The failed member's answer stays the worst. */
    for (struct member *member = job->members; member < job_end(job); member++)
        if (member->reached != STEP_LOAD)
            close_pointed(&member->fd);
    return step_all(job, STEP_TEAR_DOWN);
}

static int roll_back(struct job *job) {
    TRY(stop(job));
    TRY(step_all(job, STEP_LOAD));
    return step_all(job, STEP_RELEASE);
}

static int lock(struct job *job) {
    TRY(stop(job));
    return step_all(job, STEP_RELEASE);
}

static int attempt(struct job *job, enum operation operation) {
    static int (*const after_begin[OPERATION_END])(struct job *) = {
        [OPERATION_SNAPSHOT] = snapshot, [OPERATION_SUSPEND] = operation_save_and_tear_down,
        [OPERATION_RESUME] = resume,     [OPERATION_ROLL_BACK] = roll_back,
        [OPERATION_LOCK] = lock,
    };
    int result = operation_begin(job, operation);
    if (result == 0 && after_begin[operation])
        result = after_begin[operation](job);
    if (result < 0)
        job_abandon(job);
    return result;
}

/* Resumes the members that a failed suspend had already torn down, or could not bring back alone.
 */
static int undo_suspend(const struct job *failed) {
    AUTO_JOB struct job job = job_new(failed->timeout_ms);
    for (struct member *member = failed->members; member < job_end(failed); member++)
        if (member->reached == STEP_TEAR_DOWN || member->reached == STEP_PUBLISH)
            TRY(job_add(&job, &member->process));
    job.request.locks = failed->request.locks;
    return attempt(&job, OPERATION_RESUME);
}

static int forget_published(const struct job *failed, const struct member *member) {
    const char *path = failed->request.store;
    AUTO_JOB struct job job = job_new(failed->timeout_ms);
    if (!*path) {
        TRY(job_add(&job, &member->process));
        TRY(step_all(&job, STEP_STATUS));
        if (!job.count)
            return fail(OUTCOME_MISSING, "process %d has ended", member->process.pid);
        path = job.members[0].reply.status.store;
    }
    /* Forgetting creates nothing, so root may do it in the store of the process's user. */
    CLEANUP(store_close_pointed) struct store *store = NULL;
    TRY(store_open(path, STORE_READ, &store));
    if (member->process.uid != 0 && !store_is_owned_by(store, member->process.uid))
        return fail(OUTCOME_REFUSED, "the store %s is not process %d's own", path,
                    member->process.pid);
    return store_forget(store, member->reply.report.info.id);
}

/* Unlists what some members of a failed snapshot had already published. */
static int undo_snapshot(const struct job *failed) {
    for (struct member *member = failed->members; member < job_end(failed); member++)
        if (member->reached == STEP_PUBLISH)
            TRY(forget_published(failed, member));
    return 0;
}

int operation_run(struct job *job, enum operation operation) {
    int result = attempt(job, operation);
    if (result == 0)
        return 0;

    AUTO_FREE char *cause = must(strdup(failure_text()));
    if (operation == OPERATION_SUSPEND && undo_suspend(job) < 0)
        return fail(OUTCOME_FAILED, "%s; and others stay suspended, as resuming them failed: %s",
                    cause, failure_text());
    if (operation == OPERATION_SNAPSHOT && undo_snapshot(job) < 0)
        return fail(-result, "%s; and the snapshots of others stay listed: %s", cause,
                    failure_text());
    return fail(-result, "%s", cause);
}
