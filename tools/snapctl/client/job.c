#include "tools/snapctl/client/job.h"

#include <errno.h>
#include <poll.h>

#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/progress.h"
#include "tools/snapctl/client/reach.h"

#define GRACE_MS 1000 /* for an answer that was sent on time to arrive */
#define PING_NS NS_PER_S
#define TICK_MS 100
#define RESTORE_POLL_NS (20 * NS_PER_MS)
#define STALL_TIMEOUTS 20
#define STALL_MIN_MS 10000

static const struct {
    const char *label;
    bool waits; /* on the job's deadline; the others may take as long as they make progress */
} steps[] = {
    [STEP_STATUS] = {"Waiting for an answer", true},
    [STEP_BEGIN] = {"Waiting for its turn", true},
    [STEP_STOP] = {"Waiting for GPU work to end", true},
    [STEP_SAVE] = {"Saving", false},
    [STEP_PUBLISH] = {"Publishing", false},
    [STEP_TEAR_DOWN] = {"Freeing the GPU", false},
    [STEP_LOAD] = {"Loading", false},
    [STEP_RELEASE] = {"Releasing", false},
    [STEP_DETACH] = {"Waiting for its other clients", false},
    [STEP_ATTACH] = {"Waking", false},
    [STEP_ADOPT] = {"Waiting for the copy", false},
    [STEP_REPLAY] = {"Making its context", false},
    [STEP_MEMORY] = {"Mapping its memory", false},
    [STEP_NOTIFY] = {"Waiting for an answer", true},
    [STEP_PRECOPY] = {"Copying ahead", false},
    [STEP_STATS] = {"Waiting for an answer", true},
    [STEP_RANKS] = {"Waiting for an answer", true},
};

struct job job_new(uint64_t timeout_ms) {
    uint64_t now_ns = monotonic_ns();
    return (struct job){
        .members = allocate(1, sizeof(struct member)),
        .capacity = 1,
        .timeout_ms = timeout_ms,
        .start_ns = now_ns,
        .deadline_ns = now_ns + timeout_ms * NS_PER_MS,
        .pinged_ns = now_ns,
        .request = {.version = CONTROL_VERSION, .job = realtime_ns() ^ (uint64_t)getpid() << 40},
    };
}

void job_free(struct job *job) {
    for (struct member *member = job->members; member < job_end(job); member++) {
        fd_list_close(&member->outgoing);
        fd_list_close(&member->incoming);
        close_pointed(&member->fd);
    }
    free(job->members);
}

bool job_has_member(const struct job *job, pid_t pid) {
    for (const struct member *member = job->members; member < job_end(job); member++)
        if (member->process.pid == pid)
            return true;
    return false;
}

uint64_t job_left_ms(const struct job *job) {
    uint64_t now_ns = monotonic_ns();
    return now_ns < job->deadline_ns ? (job->deadline_ns - now_ns) / NS_PER_MS : 0;
}

int job_add_connected(struct job *job, const struct process *process, int fd) {
    if (array_reserve(&job->members, &job->capacity, job->count + 1, sizeof *job->members) < 0) {
        close_pointed(&fd);
        return fail_memory();
    }
    job->members[job->count++] = (struct member){.process = *process, .fd = fd};
    return 0;
}

int job_add(struct job *job, const struct process *process) {
    int fd;
    TRY(reach_process(process, job_left_ms(job), &fd));
    if (fd < 0)
        return 0;
    TRY(job_add_connected(job, process, fd));
    job_end(job)[-1].has_own_pid = true;
    return 0;
}

static int explain_no_members(const struct process *root) {
    if (root->state == 'Z')
        return fail(OUTCOME_MISSING, "process %d has ended", root->pid);
    if (reach_sees_gpusnap(root->pid))
        return fail(OUTCOME_MISSING,
                    "process %d has not used the GPU yet; try again once it has loaded", root->pid);
    if (process_is_foreign(root))
        return fail(OUTCOME_MISSING,
                    "process %d belongs to another user, and does not answer; if `snapctl run` has "
                    "started it, run snapctl as that user, or with sudo",
                    root->pid);
    return fail(OUTCOME_MISSING,
                "process %d was not started under gpusnap, nor was any process below it; start the "
                "program with `snapctl run COMMAND`, or find its pid with `snapctl ps`",
                root->pid);
}

/* A restore may end just after the list was read, so only a second look in vain counts. */
int job_add_tree(struct job *job, pid_t pid) {
    for (unsigned looks = 0;;) {
        struct process root;
        CLEANUP(process_list_free) struct process_list list = {0};
        TRY(process_list_read(&list));
        TRY(process_read(pid, &root));
        if (reach_sees_restore(&list, &root)) {
            if (!job_left_ms(job))
                return fail(
                    OUTCOME_RETRY,
                    "timed out: process %d is still being restored, or awaits its first dump", pid);
            sleep_ns(RESTORE_POLL_NS);
            continue;
        }
        for (size_t i = 0; i < list.count; i++)
            if (process_is_under(&list, &list.items[i], pid))
                TRY(job_add(job, &list.items[i]));
        if (job->count || ++looks == 2)
            return job->count ? 0 : explain_no_members(&root);
    }
}

static void disconnect(struct member *member, enum outcome outcome, const char *why) {
    close_pointed(&member->fd);
    member->working = false;
    member->reply = (struct reply){.outcome = outcome};
    (void)snprintf(member->reply.text, sizeof member->reply.text, "%s", why);
}

static void give_up_on(struct member *member) {
    struct process now;
    bool stopped = process_read(member->process.pid, &now) == 0 && strchr("Tt", now.state);
    disconnect(member, OUTCOME_RETRY,
               stopped ? "timed out: it is stopped, and cannot answer; send it SIGCONT"
                       : "timed out: it does not answer");
}

/* A send that fails needs no handling: the wait that follows meets the hang-up, or the silence. */
static void send_step(struct job *job, struct member *member, enum step step) {
    job->request.step = step;
    struct fd_list none = {0}, *fd_list = step == STEP_PING ? &none : &member->outgoing;
    (void)control_send(member->fd, &job->request, sizeof job->request, fd_list, MSG_DONTWAIT);
    fd_list_close(fd_list);
}

/* Whether it begins a conversation, and brings no descriptor. */
static bool can_be_sent_again(const struct job *job, enum step step) {
    return step == STEP_STATUS || step == STEP_STATS || step == STEP_NOTIFY || step == STEP_RANKS ||
           (step == STEP_BEGIN && job->request.operation != OPERATION_DUMP);
}

/* A process hangs up on its other clients when it is dumped, and on those whom a failed dump has
 * kept waiting. */
static void meet_hang_up(struct job *job, struct member *member, enum step step) {
    bool lives = member->has_own_pid && reach_has_control_thread(member->process.pid);
    close_pointed(&member->fd);
    if (lives && can_be_sent_again(job, step) && job_left_ms(job) &&
        reach_process(&member->process, job_left_ms(job), &member->fd) == 0)
        lives = member->fd >= 0;
    if (member->fd >= 0)
        send_step(job, member, step);
    else if (lives)
        disconnect(member, OUTCOME_RETRY, "it hung up before it answered");
    else
        disconnect(member, OUTCOME_MISSING, "it ended before it answered");
}

static void receive(struct job *job, struct member *member, enum step step) {
    struct reply reply;
    ssize_t size =
        control_receive(member->fd, &reply, sizeof reply, &member->incoming, MSG_DONTWAIT);
    /* A reset is reported once, ahead of any answer that was sent before the hang-up. */
    if (size < 0 && (errno == EAGAIN || errno == EINTR || errno == ECONNRESET))
        return;
    member->heard_ns = monotonic_ns();
    if (size <= 0) {
        meet_hang_up(job, member, step);
    } else if (size != sizeof reply || reply.version != CONTROL_VERSION) {
        disconnect(member, OUTCOME_REFUSED,
                   "it runs another version of gpusnap; use the snapctl that came with that one");
    } else if (reply.kind == REPLY_PROGRESS) {
        if (member->done_bytes != reply.progress.done_bytes)
            member->advanced_ns = member->heard_ns;
        member->done_bytes = reply.progress.done_bytes;
        member->total_bytes = reply.progress.total_bytes;
    } else {
        control_bound_reply(&reply, step);
        member->reply = reply;
        member->working = false;
        member->done_bytes = member->total_bytes;
        if (reply.outcome == OUTCOME_DONE)
            member->reached = step;
    }
}

static bool is_overdue(const struct job *job, const struct member *member, enum step step) {
    uint64_t due_ns = steps[step].waits ? MAX(job->deadline_ns, member->heard_ns)
                                        : member->heard_ns + job->timeout_ms * NS_PER_MS;
    return monotonic_ns() > due_ns + GRACE_MS * NS_PER_MS;
}

/* It talks, but its step is stuck in the driver or on a dead disk. */
static bool is_stalled(const struct job *job, const struct member *member) {
    return (member->heard_ns - member->advanced_ns) / NS_PER_MS >
           MAX(STALL_TIMEOUTS * job->timeout_ms, STALL_MIN_MS);
}

static void ping_idle_members(struct job *job) {
    if (monotonic_ns() - job->pinged_ns < PING_NS)
        return;
    job->pinged_ns = monotonic_ns();
    for (struct member *member = job->members; member < job_end(job); member++)
        if (member->fd >= 0 && !member->working)
            send_step(job, member, STEP_PING);
}

static bool moves_memory(const struct job *job, enum step step) {
    return step == STEP_SAVE || step == STEP_LOAD || step == STEP_PRECOPY ||
           (step == STEP_PUBLISH && job->request.operation == OPERATION_SNAPSHOT);
}

static void show_progress(const struct job *job, enum step step) {
    if (!moves_memory(job, step)) {
        progress_show_wait(steps[step].label);
        return;
    }
    uint64_t done_bytes = 0, total_bytes = 0;
    for (struct member *member = job->members; member < job_end(job); member++) {
        done_bytes += member->done_bytes;
        total_bytes += member->total_bytes;
    }
    progress_show(steps[step].label, done_bytes, total_bytes);
}

/* Waits a tick for news, and returns whether any member is still working. */
static bool hear_members(struct job *job, enum step step, struct pollfd *polls) {
    for (size_t i = 0; i < job->count; i++)
        polls[i] = (struct pollfd){job->members[i].working ? job->members[i].fd : -1, POLLIN, 0};
    (void)poll(polls, job->count, TICK_MS);

    bool working = false;
    for (struct member *member = job->members; member < job_end(job); member++) {
        /* Even if the poll saw nothing: snapctl itself may have been stopped since. */
        if (member->working)
            receive(job, member, step);
        if (member->working && is_overdue(job, member, step))
            give_up_on(member);
        if (member->working && is_stalled(job, member))
            disconnect(member, OUTCOME_RETRY, "timed out: it makes no progress");
        working |= member->working;
    }
    return working;
}

static int worst_failure(const struct job *job) {
    const struct member *worst = NULL;
    for (struct member *member = job->members; member < job_end(job); member++) {
        uint32_t outcome = member->reply.outcome;
        if (outcome &&
            (!worst || (worst->reply.outcome == OUTCOME_RETRY && outcome != OUTCOME_RETRY)))
            worst = member;
    }
    if (!worst)
        return 0;
    AUTO_FREE char *text = text_one_line(worst->reply.text);
    return fail(worst->reply.outcome, "process %d: %s", worst->process.pid, text);
}

/* The use that has called a sleep off must not wait until the other ranks have saved. */
static bool is_called_off(const struct job *job, enum step step) {
    return job->request.saving.cause != CAUSE_REQUEST &&
           (step == STEP_PRECOPY || step == STEP_SAVE) && worst_failure(job) < 0;
}

void job_post(struct job *job, struct member *only, enum step step, uint64_t timeout_ms) {
    job->request.timeout_ms = timeout_ms;
    for (struct member *member = job->members; member < job_end(job); member++) {
        member->done_bytes = member->total_bytes = 0;
        if (member->fd < 0 || (only && member != only))
            continue;
        member->working = true;
        send_step(job, member, step);
    }
}

int job_await(struct job *job, enum step step) {
    bool working = false;
    for (struct member *member = job->members; member < job_end(job); member++) {
        member->heard_ns = member->advanced_ns = monotonic_ns();
        working |= member->working;
    }

    AUTO_FREE struct pollfd *polls = allocate(job->count, sizeof *polls);
    if (working && moves_memory(job, step))
        show_progress(job, step);
    while (working && hear_members(job, step, polls) && !is_called_off(job, step)) {
        ping_idle_members(job);
        show_progress(job, step);
    }
    progress_clear();
    return worst_failure(job);
}

int job_step(struct job *job, struct member *only, enum step step, uint64_t timeout_ms) {
    job_post(job, only, step, timeout_ms);
    return job_await(job, step);
}

int job_ask_status(struct job *job) {
    int result = job_step(job, NULL, STEP_STATUS, job_left_ms(job));
    size_t left = 0;
    for (const struct member *member = job->members; member < job_end(job); member++)
        if (member->reply.outcome != OUTCOME_MISSING)
            job->members[left++] = *member;
    job->count = left;
    return left ? worst_failure(job) : result;
}

/* The backlog of one that is stopped fills up with those who have asked before. */
static void add_or_warn(struct job *job, const struct process *process) {
    int result = job_add(job, process);
    if (result == -OUTCOME_RETRY && job_add_connected(job, process, -1) == 0)
        disconnect(job_end(job) - 1, OUTCOME_RETRY, failure_text());
    else if (result < 0)
        print_warning("%s", failure_text());
}

int job_ask_everyone(struct job *job) {
    CLEANUP(process_list_free) struct process_list list = {0};
    TRY(process_list_read(&list));
    for (size_t i = 0; i < list.count; i++)
        if (!process_is_foreign(&list.items[i]))
            add_or_warn(job, &list.items[i]);

    (void)job_ask_status(job);
    for (struct member *member = job->members; member < job_end(job); member++) {
        struct reply *reply = &member->reply;
        if (reply->outcome == OUTCOME_DONE)
            continue;
        reply->status = (struct process_status){.state = "unknown"};
        (void)snprintf(reply->status.reasons, sizeof reply->status.reasons, "%s", reply->text);
    }
    return 0;
}

void job_add_phases(const struct job *job, json_t *phases) {
    for (const struct member *member = job->members; member < job_end(job); member++) {
        const struct report *report = &member->reply.report;
        for (size_t i = 0; i < report->phase_count; i++) {
            AUTO_FREE char *name = text_valid(report->phases[i].name);
            AUTO_JSON json_t *seconds = json_seconds(report->phases[i].duration_ns);
            if (json_number_value(seconds) >= json_number_value(json_object_get(phases, name)))
                json_put(phases, name, TAKE(seconds));
        }
    }
}

void job_abandon(struct job *job) {
    for (struct member *member = job->members; member < job_end(job); member++)
        if (member->fd >= 0)
            (void)shutdown(member->fd, SHUT_WR);
    for (struct member *member = job->members; member < job_end(job); member++) {
        if (member->fd >= 0)
            (void)poll(&(struct pollfd){member->fd, POLLIN, 0}, 1, GRACE_MS);
        close_pointed(&member->fd);
    }
}
