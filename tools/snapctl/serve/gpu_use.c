#include "tools/snapctl/serve/gpu_use.h"

#include <sys/socket.h>
#include <unistd.h>

#include "tools/snapctl/base/spawn.h"
#include "tools/snapctl/client/operation.h"

#define QUESTIONS_PER_SPELL 16
#define PERIOD_MIN_NS (50 * NS_PER_MS)
#define PERIOD_MAX_NS NS_PER_S
#define ANSWER_MS 1000
#define QUEUES_MS 50 /* an idle program has no work to wait for */

struct answer {
    uint64_t total; /* differs from the last if there has been a use in between */
    bool is_silent, is_in_operation, has_queued_work;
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
    }
    bool checks_queues = use->checks_queues && answer.total == use->total;
    for (const struct member *member = job.members; member < job_end(&job); member++)
        if (checks_queues && !answer.has_queued_work && is_in_state(member, "running"))
            answer.has_queued_work = has_queued_work(&member->process);
    return answer;
}

/* A client that serve closes must not stay open here. */
static _Noreturn void run_asker(const struct gpu_use *use, int channel) {
    if (dup2(channel, SPAWN_FIRST_FD) == SPAWN_FIRST_FD) {
        closefrom(SPAWN_FIRST_FD + 1);
        struct answer answer = ask_copy(use);
        (void)send(SPAWN_FIRST_FD, &answer, sizeof answer, MSG_NOSIGNAL);
    }
    _exit(0);
}

static void on_answer(void *owner, struct watch *channel) {
    struct gpu_use *use = owner;
    struct answer answer;
    if (recv(channel->fd, &answer, sizeof answer, 0) != sizeof answer)
        answer = (struct answer){.is_silent = true};
    watch_close(channel);
    uint64_t now_ns = monotonic_ns();
    use->is_answer_fresh = !answer.is_silent || now_ns - use->heard_ns > use->patience_ns;
    if (answer.is_silent)
        return;
    use->was_busy = answer.total != use->total || answer.is_in_operation || answer.has_queued_work;
    if (use->was_busy)
        use->used_ns = now_ns;
    use->heard_ns = now_ns;
    use->total = answer.total;
}

/* Without a child the channel ends, which is an answer too. */
static void ask(struct gpu_use *use) {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0)
        return;
    if (spawn_fork() == 0)
        run_asker(use, ends[1]);
    close_pointed(&ends[1]);
    use->channel.fd = ends[0];
    watch_for(&use->channel, EPOLLIN);
}

void gpu_use_start(struct gpu_use *use, pid_t init, uint64_t patience_ns) {
    watch_close(&use->channel);
    uint64_t now_ns = monotonic_ns();
    *use = (struct gpu_use){
        init, patience_ns, {-1, 0, on_answer, use}, .heard_ns = now_ns, .used_ns = now_ns};
}

bool gpu_use_is_over(struct gpu_use *use, uint64_t since_ns, uint64_t quiet_ns,
                     uint64_t *ret_next_ns) {
    uint64_t due_ns = MAX(since_ns, use->used_ns) + quiet_ns, now_ns = monotonic_ns();
    uint64_t period_ns = MIN(MAX(quiet_ns / QUESTIONS_PER_SPELL, PERIOD_MIN_NS), PERIOD_MAX_NS);
    uint64_t next_ns = MAX(since_ns, use->asked_ns) + period_ns;
    if (use->asked_ns < due_ns)
        next_ns = MIN(next_ns, due_ns);
    use->heard_ns = MAX(use->heard_ns, since_ns);
    if (use->channel.fd < 0 && !use->is_answer_fresh && now_ns >= next_ns) {
        use->asked_ns = now_ns;
        use->checks_queues = now_ns >= due_ns || use->was_busy;
        next_ns = now_ns + period_ns;
        ask(use);
    }
    *ret_next_ns = use->channel.fd < 0 ? next_ns : NEVER;
    return use->is_answer_fresh && use->checks_queues && use->asked_ns >= due_ns;
}

void gpu_use_age(struct gpu_use *use) {
    use->is_answer_fresh = false;
}
