#include "tools/snapctl/process/gpu_suspend.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/protocol/lent_packs.h"
#include "common/settings/parse_values.h"
#include "tools/snapctl/base/caller.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/client/operation.h"
#include "tools/snapctl/client/reach.h"
#include "tools/snapctl/process/caller_rights.h"
#include "tools/snapctl/process/job_root.h"
#include "tools/snapctl/snapshot/retention.h"

#define POLL_MS 20
#define WAKE_TIMEOUT_MS 600000 /* for one that loads its memory unaided, and so says nothing */

static int choose_store(struct job *job) {
    const struct member *first = job->members;
    if (*job->request.store)
        return 0;
    if (first->process.uid != geteuid() || !process_shares(first->process.pid, "root") ||
        !*first->reply.status.store)
        return default_store(job->request.store);
    COPY_TEXT(job->request.store, first->reply.status.store);
    return 0;
}

/* The process hangs up on a client that is silent for long, or that is there during a dump. */
static int reconnect(struct job *job, struct member *member) {
    close_pointed(&member->fd);
    TRY(reach_process(&member->process, job_left_ms(job), &member->fd));
    return member->fd < 0 ? fail(OUTCOME_MISSING, "process %d has ended", member->process.pid) : 0;
}

/* Its own queue would turn us away, and a preemption must not lose its dump to a periodic one. */
static int await_other_dumps(const struct job *job, const struct member *member,
                             struct parking *parking) {
    const struct process *its = &member->process;
    struct process_path path = /* each of an agent's workers has a /proc of its own */
        caller ? process_path(its->pid, "root/proc/%d/map_files", its->inner_pid)
               : process_path(its->pid, "map_files");
    parking->lock = open_as_caller(path.text, O_DIRECTORY);
    while (flock(parking->lock, LOCK_EX | LOCK_NB) < 0 && errno == EWOULDBLOCK) {
        if (!job_left_ms(job))
            return fail(OUTCOME_RETRY, "timed out: process %d is being dumped already",
                        member->process.pid);
        sleep_ns(POLL_MS * NS_PER_MS);
    }
    return 0;
}

int members_check(struct members *members, pid_t root) {
    struct job *job = &members->job;
    TRY(job_add_tree(job, root));
    members->parkings = allocate(job->count, sizeof *members->parkings);
    for (size_t i = 0; i < job->count; i++)
        members->parkings[i] = (struct parking){.staging = TMPDIR_INIT, .folder = -1, .lock = -1};
    for (size_t i = 0; i < job->count; i++)
        TRY(await_other_dumps(job, &job->members[i], &members->parkings[i]));
    for (size_t i = 0; i < job->count; i++)
        TRY(reconnect(job, &job->members[i]));
    TRY(job_root_check(job, root));
    TRY(job_step(job, NULL, STEP_STATUS, job_left_ms(job)));
    TRY(choose_store(job));
    TRY(store_open(job->request.store, STORE_WRITE, &members->store));
    if (!caller) /* whose links could lead to any store */
        scratch_stores_gc(job->request.store);
    (void)store_gc(members->store); /* this dump may need what interrupted ones have left */
    return 0;
}

/* Takes those that were suspended through a suspend or a resume. */
static int run_on_suspended(const struct members *members, enum operation operation) {
    AUTO_JOB struct job job = job_new(members->job.timeout_ms);
    for (size_t i = 0; i < members->job.count; i++)
        if (members->parkings[i].was_suspended)
            TRY(job_add(&job, &members->job.members[i].process));
    return job.count ? operation_run(&job, operation) : 0;
}

int members_resume(struct members *members) {
    struct job *job = &members->job;
    for (size_t i = 0; i < job->count; i++) {
        const struct process_status *status = &job->members[i].reply.status;
        members->parkings[i].was_suspended = /* one that only sleeps wakes by itself */
            strcmp(status->state, "suspended") == 0 && !status->wakes_on_use;
    }
    int result = run_on_suspended(members, OPERATION_RESUME);
    if (result < 0)
        return fail(-result, "a suspended process is resumed for its dump, but: %s",
                    failure_text());
    return 0;
}

static int open_folder_for(const struct process *process, const char *store,
                           struct parking *parking) {
    if (process->uid == geteuid()) {
        parking->folder = open(store, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
        return parking->folder < 0 ? fail_errno(errno, "cannot open the store %s", store) : 0;
    }
    TRY(tmpdir_open_in(&parking->staging, store));
    if (mkdirat(parking->staging.fd, "store", 0700) == 0)
        parking->folder = openat(parking->staging.fd, "store", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (parking->folder < 0 || fchown(parking->folder, process->uid, (gid_t)-1) < 0)
        return fail_errno(errno, "cannot make a folder for process %d in %s", process->pid, store);
    return 0;
}

static int prepare(struct job *job, struct member *member, struct parking *parking) {
    TRY(reconnect(job, member));
    TRY(rights_check_process(member->process.pid, member->process.pid)); /* it may have left */
    TRY(open_folder_for(&member->process, job->request.store, parking));
    int copy = fcntl(parking->folder, F_DUPFD_CLOEXEC, 0);
    if (copy < 0)
        return fail_errno(errno, "cannot pass on the store");
    member->outgoing = (struct fd_list){{copy}, 1};
    return 0;
}

static int detach(struct job *job) {
    for (struct member *member = job->members; member < job_end(job); member++) {
        int ends[2];
        TRY(process_make_socket_pair(member->process.pid, ends));
        member->outgoing = (struct fd_list){{ends[1]}, 1};
        job_post(job, member, STEP_DETACH, job->timeout_ms);
        close_pointed(&member->fd);
        member->fd = ends[0];
    }
    TRY(job_await(job, STEP_DETACH));
    /* This does nothing, but its answer shows that they have closed the listener that they sent. */
    return job_step(job, NULL, STEP_RELEASE, job->timeout_ms);
}

/* Each is about to drop its own pin on its only copy. This opens all the packs. */
static int open_parked(void *context) {
    ONLY_READING;
    const struct members *members = context;
    for (size_t i = 0; i < members->job.count; i++) {
        struct parking *parking = &members->parkings[i];
        CLEANUP(store_close_pointed) struct store *store = NULL;
        TRY(store_open_folder(parking->folder, members->job.request.store, STORE_READ, &store));
        TRY(stored_open_id(store, members->job.members[i].reply.report.info.id, &parking->stored));
    }
    return 0;
}

static int take_dump_step(void *context, enum step step, uint64_t timeout_ms) {
    struct members *members = context;
    struct job *job = &members->job;
    if (step != STEP_DETACH)
        return operation_take_step(job, step, timeout_ms);
    (void)reservation_add_for(&members->reservation, job); /* members_wake() makes sure */
    TRY(as_caller(open_parked, members));
    return detach(job);
}

int members_park(struct members *members) {
    struct job *job = &members->job;
    job->deadline_ns = monotonic_ns() + job->timeout_ms * NS_PER_MS;
    for (size_t i = 0; i < job->count; i++)
        TRY(prepare(job, &job->members[i], &members->parkings[i]));
    members->parked = true;
    return operation_take_steps(job, OPERATION_DUMP, take_dump_step, members);
}

static int take_step_to_wake(void *context, enum step step, uint64_t timeout_ms) {
    struct job *job = context;
    (void)timeout_ms; /* the wait below may use it all, so each step has the whole timeout */
    job->deadline_ns = monotonic_ns() + job->timeout_ms * NS_PER_MS;
    /* Only the driver's restore fails for good, so wait for any other program to free memory. */
    while (step == STEP_LOAD && reservation_check(job) == -OUTCOME_RETRY && job_left_ms(job))
        sleep_ns(POLL_MS * NS_PER_MS);
    return operation_take_step(job, step, job->timeout_ms);
}

/* Readies what ATTACH brings. Returns false if we do not have its listener. */
static bool prepare_attach(struct member *member, const struct parking *parking) {
    if (!member->incoming.count || !parking->stored.snapshot)
        return false;
    struct fd_list *outgoing = &member->outgoing;
    int packs = packs_lend(parking->stored.snapshot);
    if (packs >= 0)
        outgoing->fds[outgoing->count++] = packs;
    outgoing->fds[outgoing->count++] = member->incoming.fds[--member->incoming.count];
    return true;
}

int members_wake(struct members *members) {
    struct job *job = &members->job;
    reservation_drop(&members->reservation);
    for (size_t i = 0; i < job->count; i++)
        (void)prepare_attach(&job->members[i], &members->parkings[i]);
    return operation_take_steps(job, OPERATION_REATTACH, take_step_to_wake, job);
}

/* One that is parked resumes by itself first. Returns whether it has done with its snapshot. */
static bool await_hang_up(struct member *member) {
    struct reply reply;
    while (poll(&(struct pollfd){member->fd, POLLIN, 0}, 1, WAKE_TIMEOUT_MS) > 0)
        if (recv(member->fd, &reply, sizeof reply, MSG_DONTWAIT) <= 0)
            return true;
    return false;
}

static void unpark(struct members *members) {
    struct job *job = &members->job;
    reservation_drop(&members->reservation);
    for (size_t i = 0; i < job->count; i++) {
        struct member *member = &job->members[i];
        if (prepare_attach(member, &members->parkings[i]))
            job_post(job, member, STEP_ATTACH, job->timeout_ms);
        fd_list_close(&member->outgoing);
        fd_list_close(&member->incoming);
        (void)shutdown(member->fd, SHUT_WR);
    }
    for (size_t i = 0; i < job->count; i++) {
        struct parking *parking = &members->parkings[i];
        struct member *member = &job->members[i];
        stored_close(&parking->stored);
        /* One that stopped answering may yet wake, and look for its snapshot. */
        if (member->fd < 0 ? member->reply.outcome == OUTCOME_RETRY : !await_hang_up(member))
            parking->staging.lasts = true;
        else if (!parking->staging.path && member->reached != STEP_STATUS &&
                 member->reply.report.info.for_dump && *member->reply.report.info.id)
            (void)store_forget(members->store, member->reply.report.info.id);
    }
}

void members_close(struct members *members) {
    if (members->parked) {
        unpark(members);
        (void)store_gc(members->store);
    }
    if (members->parkings && run_on_suspended(members, OPERATION_SUSPEND) < 0)
        print_warning("a process that was suspended now runs: %s", failure_text());
    for (size_t i = 0; members->parkings && i < members->job.count; i++) {
        close_pointed(&members->parkings[i].lock);
        close_pointed(&members->parkings[i].folder);
        tmpdir_close(&members->parkings[i].staging);
    }
    free(members->parkings);
    store_close(members->store);
    job_free(&members->job);
}
