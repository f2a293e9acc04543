#include "tools/snapctl/client/operation.h"

#include "tools/snapctl/base/output.h"
#include "tools/snapctl/client/gpu_reservation.h"
#include "tools/snapctl/client/ranks_stop.h"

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

/* One at a time and in pid order, so that two clients never each hold what the other awaits. One
 * that needs no steps is held until all have begun, or another client could overtake this one. */
static int begin(struct job *job) {
    bool is_wanted = job->request.saving.cause != CAUSE_USE;
    job->request.saving.has_peers = job->count > 1;
    for (struct member *member = job->members; member < job_end(job); member++) {
        TRY(job_step(job, member, STEP_BEGIN, job_left_ms(job)));
        is_wanted |= member->reply.report.is_wanted;
        for (const struct member *other = job->members; other < member; other++)
            if (have_gpu_in_common(&member->reply.report, &other->reply.report))
                job->request.saving.shares_gpu = true;
    }
    for (struct member *member = job->members; member < job_end(job); member++)
        if (member->reply.report.already)
            close_pointed(&member->fd);
    job->request.saving.begun_ns = monotonic_ns();
    return is_wanted ? 0 : STEPS_DONE;
}

/* An importer is refused when its exporter fails, which is the one that knows why. */
static void drop_refusals(struct job *job) {
    bool has_cause = false;
    for (const struct member *member = job->members; member < job_end(job); member++)
        has_cause |= member->reply.outcome && member->reply.outcome != OUTCOME_REFUSED;
    for (struct member *member = job->members; has_cause && member < job_end(job); member++)
        if (member->reply.outcome == OUTCOME_REFUSED)
            member->reply.outcome = OUTCOME_DONE;
}

static int load_to_resume(struct job *job) {
    TRY(reservation_check(job));
    if (step_all(job, STEP_LOAD) == 0)
        return 0;

    drop_refusals(job);
    /* A hang-up would let those that did load run. The failed member's answer stays the worst. */
    for (struct member *member = job->members; member < job_end(job); member++)
        if (member->reached != STEP_LOAD)
            close_pointed(&member->fd);
    return step_all(job, STEP_TEAR_DOWN);
}

static uint64_t device_bytes_of(const struct job *job) {
    uint64_t bytes = 0;
    for (const struct member *member = job->members; member < job_end(job); member++)
        bytes += member->fd >= 0 ? member->reply.report.info.device_bytes : 0;
    return bytes;
}

int operation_take_step(void *context, enum step step, uint64_t timeout_ms) {
    struct job *job = context;
    if (step == STEP_BEGIN)
        return begin(job);
    if (step == STEP_STOP && job->count > 1)
        return ranks_stop(job, timeout_ms);
    if (step == STEP_LOAD)
        job->request.saving.job_bytes = device_bytes_of(job);
    if (step == STEP_LOAD && job->request.operation == OPERATION_RESUME)
        return load_to_resume(job);
    return job_step(job, NULL, step, timeout_ms);
}

int operation_take_steps(struct job *job, enum operation operation, step_taker *take,
                         void *context) {
    if (operation < OPERATION_END)
        job->request.operation = operation;
    return steps_run(&(struct stepper){take, context, &job->deadline_ns, job->count > 1},
                     operation);
}

static int attempt(struct job *job, enum operation operation) {
    int result = operation_take_steps(job, operation, operation_take_step, job);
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
