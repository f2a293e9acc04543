#include "shim/engine/ranks.h"

#include <unistd.h>

#include "common/base/util.h"
#include "common/pool/eviction.h"
#include "shim/core/errno_cancel_guard.h"
#include "shim/core/settings.h"
#include "shim/engine/operation_task.h"
#include "shim/engine/preflight.h"
#include "shim/engine/socket_peers.h"
#include "shim/objects/ipc/ipc.h"

#define PAUSE_NS (20 * NS_PER_MS)
#define KNOWN_NS NS_PER_S /* a call that waits for memory is repeated much more often */

static struct last_step last_step; /* under the process's lock */

static struct last_step read_last_step(void) {
    LOCK_SCOPE(&process.lock);
    return last_step;
}

static int add_exporters(struct ranks *ties) {
    LOCK_SCOPE(&ipc.lock);
    FOR_EACH_SHARED(shared)
        if (ipc_is_import(shared))
            TRY(ranks_add(ties, (pid_t)shared->key.ipc_handle.pid));
    return 0;
}

/* Finding out about NCCL takes longest, so it comes last, and a yes is kept. */
static int add_nccl_peers(struct ranks *ties) {
    static bool uses_nccl;
    uint32_t count = ties->count;
    int result = socket_peers_add(ties);
    if (uses_nccl || (result == 0 && ties->count == count))
        return result;
    AUTO_FREE struct preflight *preflight = malloc(sizeof *preflight);
    TRY(preflight ? preflight_run(preflight) : fail_memory());
    uses_nccl = preflight->uses_nccl;
    if (!uses_nccl)
        ties->count = count;
    return uses_nccl ? result : 0;
}

/* It makes no new ties while it is suspended, and every rank that a request wakes asks for them. */
int ranks_list_ties(struct ranks *ret_ties) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static struct ranks ties;
    static uint64_t known_suspend; /* counted from 1 */
    LOCK_SCOPE(&lock);
    struct process_summary summary = process_summary();
    if (summary.is_lost)
        return fail(OUTCOME_MISSING, "it has lost its GPU state");
    if (known_suspend != summary.arrivals + 1) {
        ties.count = 0;
        TRY(add_exporters(&ties));
        TRY(exports_list_importers(&ties));
        TRY(add_nccl_peers(&ties));
        known_suspend = summary.is_suspended ? summary.arrivals + 1 : 0;
    }
    *ret_ties = ties;
    ret_ties->last_step = read_last_step();
    return 0;
}

/* One that has ended has none, and nor has one that refuses to say, as another user's does. */
static int ask_for_ties(pid_t pid, struct ranks *ret_ties) {
    AUTO_FREE struct reply *reply = calloc(1, sizeof *reply);
    if (!reply)
        return fail_memory();
    int result = ipc_converse(pid, STEP_TIES, &(struct ipc_request){0}, reply, NULL);
    if (result == -OUTCOME_RETRY || (result == -OUTCOME_FAILED && !reply->outcome))
        return fail(OUTCOME_RETRY, "cannot tell which processes form its job: %s", failure_text());
    control_bound_reply(reply, STEP_TIES);
    *ret_ties = result < 0 ? (struct ranks){0} : reply->ranks;
    return 0;
}

static int follow_ties(struct ranks *ranks) {
    AUTO_FREE struct ranks *ties = NULL; /* of each rank */
    size_t capacity = 0;
    TRY(array_reserve(&ties, &capacity, 1, sizeof *ties));
    TRY(ranks_list_ties(&ties[0]));
    for (uint32_t rank = 0; rank < ranks->count; rank++) {
        for (uint32_t i = 0; i < ties[rank].count; i++) {
            pid_t pid = ties[rank].pids[i];
            if (ranks_have(ranks, pid))
                continue;
            TRY(array_reserve(&ties, &capacity, ranks->count + 1, sizeof *ties));
            struct ranks *its = &ties[ranks->count];
            TRY(ask_for_ties(pid, its));
            if (!ranks_have(its, ranks->pids[rank]))
                continue;
            TRY(ranks_add(ranks, pid));
            ranks->used_ns = MAX(ranks->used_ns, its->used_ns);
        }
    }
    return 0;
}

int ranks_find(struct ranks *ret_ranks) {
    *ret_ranks = (struct ranks){.count = 1, .pids = {getpid()}};
    if (process_summary().is_lost)
        return 0;
    TRY(process_hold_off_dump());
    int result = follow_ties(ret_ranks);
    process_note_tidy();
    if (result == 0)
        eviction_set_ranks(ret_ranks);
    return result;
}

int ranks_await(struct ranks *ret_ranks) {
    uint64_t deadline_ns = monotonic_ns() + TASK_TIMEOUT_MS * NS_PER_MS;
    int result;
    while ((result = ranks_find(ret_ranks)) == -OUTCOME_RETRY &&
           !process_summary().turns_others_away && monotonic_ns() < deadline_ns)
        sleep_ns(PAUSE_NS);
    return result;
}

void ranks_note_step(uint64_t job, enum step step) {
    LOCK_SCOPE(&process.lock);
    last_step = (struct last_step){job, step, .expects_more = true};
}

void ranks_note_end(void) {
    LOCK_SCOPE(&process.lock);
    last_step.expects_more = false;
}

/* Returns 1 if another rank has been given it, 0 if none will be, and otherwise a failure. */
static int look_for_step(uint64_t job, enum step step) {
    struct ranks ranks = {.count = 1, .pids = {getpid()}}, its;
    int result = follow_ties(&ranks);
    for (uint32_t i = 1; i < ranks.count; i++) {
        TRY(ask_for_ties(ranks.pids[i], &its));
        if (its.last_step.job == job && its.last_step.step == step)
            return 1;
        if (its.last_step.job == job && its.last_step.expects_more)
            result = -OUTCOME_RETRY;
    }
    return result;
}

bool ranks_were_given(uint64_t job, enum step step) {
    uint64_t deadline_ns = monotonic_ns() + CONTROL_SILENCE_MS * NS_PER_MS;
    int result;
    while ((result = look_for_step(job, step)) < 0 && monotonic_ns() < deadline_ns)
        sleep_ns(PAUSE_NS);
    return result > 0;
}

bool ranks_evict_for_call(void) {
    static _Atomic uint64_t known_until_ns;
    PRESERVE_THREAD_STATE();
    if (*settings()->pool && monotonic_ns() >= known_until_ns) {
        AUTO_FREE struct ranks *ranks = malloc(sizeof *ranks);
        if (ranks && ranks_find(ranks) == 0)
            known_until_ns = monotonic_ns() + KNOWN_NS;
    }
    return evict_for_call();
}
