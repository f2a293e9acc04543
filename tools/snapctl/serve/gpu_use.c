#include "tools/snapctl/serve/gpu_use.h"

#include <signal.h>

#include "tools/snapctl/client/operation.h"

#define QUESTIONS_PER_SPELL 16
#define PERIOD_MIN_NS (50 * NS_PER_MS)
#define PERIOD_MAX_NS NS_PER_S
#define ANSWER_MS 1000
#define QUEUES_MS 50 /* an idle program has no work to wait for */

struct answer {
    uint64_t total; /* differs from the last if there has been a use in between */
    bool is_silent, is_in_operation, has_queued_work, runs;
};

static bool is_in_state(const struct member *member, const char *state) {
    return strcmp(member->reply.status.state, state) == 0;
}

/* A kernel may run for long without a call. Only a stopped program can be asked about that, so this
 * takes the first steps of a lock, which the hang-up undoes. */
static bool has_queued_work(const struct process *process) {
    AUTO_JOB struct job job = job_new(ANSWER_MS);
    job.request.operation = OPERATION_LOCK;
    job.request.saving.only_looks = true;
    int result = job_add(&job, process);
    if (result == 0)
        result = job_step(&job, NULL, STEP_BEGIN, 0);
    if (result == 0)
        result = job_step(&job, NULL, STEP_STOP, QUEUES_MS);
    job_abandon(&job);
    return result == -OUTCOME_RETRY;
}

static struct answer ask_copy(const struct gpu_use *use) {
    AUTO_JOB struct job job = job_new(ANSWER_MS);
    int result = job_add_tree(&job, use->init);
    if (result == 0)
        result = job_ask_status(&job);
    if (result < 0 && result != -OUTCOME_MISSING)
        return (struct answer){.is_silent = true};

    struct answer answer = {0};
    for (const struct member *member = job.members; member < job_end(&job); member++) {
        const struct process_status *status = &member->reply.status;
        answer.total += (uint64_t)member->process.pid + status->launches + status->uses;
        answer.is_in_operation |= !is_in_state(member, "running") &&
                                  !is_in_state(member, "suspended") &&
                                  !is_in_state(member, "locked") && !is_in_state(member, "lost");
        answer.runs |= is_in_state(member, "running");
    }
    bool checks_queues = use->checks_queues && answer.total == use->total;
    for (const struct member *member = job.members; member < job_end(&job); member++)
        if (checks_queues && !answer.has_queued_work && is_in_state(member, "running"))
            answer.has_queued_work = has_queued_work(&member->process);
    return answer;
}

static void run_asker(void *use) {
    struct answer answer = ask_copy(use);
    child_reply(&answer, sizeof answer, NULL);
}

static void on_answer(void *owner, struct watch *channel) {
    (void)channel;
    struct gpu_use *use = owner;
    struct answer answer;
    if (!child_read(&use->asker, &answer, sizeof answer, NULL))
        answer = (struct answer){.is_silent = true};
    child_end(&use->asker, SIGKILL);
    uint64_t now_ns = monotonic_ns();
    use->is_answer_fresh = !answer.is_silent || now_ns - use->heard_ns > use->patience_ns;
    if (answer.is_silent)
        return;
    use->was_busy = answer.total != use->total || answer.is_in_operation || answer.has_queued_work;
    use->is_working = use->was_busy && !use->is_after_traffic;
    use->wants_gpu = use->is_suspended && (use->is_working || answer.runs);
    if (use->was_busy)
        use->used_ns = now_ns;
    if (use->is_working)
        use->worked_ns = now_ns;
    use->heard_ns = now_ns;
    use->total = answer.total;
}

void gpu_use_open(struct gpu_use *use, struct timer *timer, uint64_t patience_ns) {
    *use = (struct gpu_use){.patience_ns = patience_ns, .asker = child_new(on_answer, use, timer)};
}

void gpu_use_interrupt(struct gpu_use *use) {
    child_end(&use->asker, SIGKILL);
    use->interrupted_ns = monotonic_ns();
    use->wants_gpu = use->is_working = use->is_answer_fresh = false;
}

bool gpu_use_is_over(struct gpu_use *use, uint64_t since_ns, uint64_t quiet_ns,
                     uint64_t *ret_next_ns) {
    uint64_t due_ns = MAX(since_ns, use->used_ns) + quiet_ns, now_ns = monotonic_ns();
    uint64_t period_ns = MIN(MAX(quiet_ns / QUESTIONS_PER_SPELL, PERIOD_MIN_NS), PERIOD_MAX_NS);
    uint64_t next_ns = MAX(since_ns, use->asked_ns) + period_ns;
    if (use->asked_ns < due_ns)
        next_ns = MIN(next_ns, due_ns);
    use->heard_ns = MAX(use->heard_ns, since_ns);
    if (!child_runs(&use->asker) && !use->is_answer_fresh && now_ns >= next_ns) {
        use->is_after_traffic = use->asked_ns < MAX(since_ns, use->interrupted_ns);
        use->asked_ns = now_ns;
        use->checks_queues = now_ns >= due_ns || use->was_busy;
        next_ns = now_ns + period_ns;
        (void)child_start(&use->asker, run_asker, use); /* or else it is tried again */
    }
    *ret_next_ns = child_runs(&use->asker) ? NEVER : next_ns;
    return use->is_answer_fresh && use->checks_queues && use->asked_ns >= due_ns;
}

void gpu_use_age(struct gpu_use *use) {
    use->is_answer_fresh = false;
}
