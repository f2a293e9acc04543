#include "tools/snapctl/client/ranks.h"

#include "tools/snapctl/base/output.h"

#define PAUSE_MS 20

/* A process that is being dumped says to try again. */
static int ask_for_ranks(struct job *job, struct member *member) {
    for (;; sleep_ns(PAUSE_MS * NS_PER_MS)) {
        int result = job_step(job, member, STEP_RANKS, job_left_ms(job));
        if (result ==
            -OUTCOME_FAILED) { /* it is a copy of an older release, or BEGIN will fail too */
            member->reply = (struct reply){0};
            return 0;
        }
        if (result != -OUTCOME_RETRY || member->fd < 0 || job_left_ms(job) <= PAUSE_MS)
            return result;
    }
}

static int add_rank(struct job *job, const struct process *process) {
    if (!job_has_member(job, process->pid))
        TRY(job_add(job, process));
    for (struct member *member = job->members; member < job_end(job); member++)
        member->has_its_ranks |= member->process.pid == process->pid;
    return 0;
}

static int add_ranks_of(struct job *job, struct member *member) {
    TRY(ask_for_ranks(job, member));
    const struct ranks ranks = member->reply.ranks;
    const struct process asked = member->process;
    if (ranks.count < 2)
        return 0;
    CLEANUP(process_list_free) struct process_list list = {0};
    TRY(process_list_read(&list));
    uint64_t pid_namespace = process_namespace(asked.pid, "pid");
    for (const struct process *each = list.items; each < list.items + list.count; each++)
        if (ranks_have(&ranks, each->inner_pid) && each->nested == asked.nested &&
            (!each->nested || process_namespace(each->pid, "pid") == pid_namespace))
            TRY(add_rank(job, each));
    return 0;
}

static int compare_members(const void *first, const void *second) {
    return ((const struct member *)first)->process.pid -
           ((const struct member *)second)->process.pid;
}

int job_add_ranks(struct job *job) {
    for (size_t i = 0; i < job->count; i++)
        if (!job->members[i].has_its_ranks)
            TRY(add_ranks_of(job, &job->members[i]));
    qsort(job->members, job->count, sizeof *job->members, compare_members);
    return 0;
}
