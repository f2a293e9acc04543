/* The side of legacy IPC that makes handles. */
#include <unistd.h>

#include "common/base/util.h"
#include "hooks.h"
#include "shim/core/gate.h"
#include "shim/objects/ipc/ipc.h"
#include "shim/objects/memory/allocation.h"

_Static_assert(sizeof(struct ticket) <= CU_IPC_HANDLE_SIZE, "a ticket travels as an IPC handle");

CUresult ipc_export(struct object *object, uint64_t id, const CUipcEventHandle *event,
                    char ret_handle[CU_IPC_HANDLE_SIZE]) {
    LOCK_SCOPE(&ties.lock);
    struct ticket ticket = {event ? TICKET_EVENT : TICKET_MEMORY, (uint64_t)getpid(), ties_secret(),
                            id};
    struct tie *tie = object->extra ? object->extra : tie_new(&ticket, object, false);
    if (!tie)
        return CUDA_ERROR_OUT_OF_MEMORY;
    if (event)
        tie->event = *event;
    memset(ret_handle, 0, CU_IPC_HANDLE_SIZE);
    memcpy(ret_handle, &tie->key.ticket, sizeof tie->key.ticket);
    return CUDA_SUCCESS;
}

CUresult hook_cuIpcGetEventHandle(CUipcEventHandle *pHandle, CUevent event) {
    CUresult status = driver.cuIpcGetEventHandle(pHandle, inward(event));
    struct object *object = object_find_typed(event, RECORD_EVENT);
    if (status == CUDA_SUCCESS && !object)
        obstacle_note(OBSTACLE_SHARED_BY_DRIVER, "cuIpcGetEventHandle");
    return status || !object || !pHandle
               ? status
               : ipc_export(object, object->serial, pHandle, pHandle->reserved);
}

/* Some drivers may want a context for this. */
static int export_block(const struct object *allocation, struct parcel *enclosed) {
    int result = region_export(allocation->source, &enclosed->fds[0]);
    if (result < 0 && driver.cuCtxSetCurrent(allocation->owner->real) == CUDA_SUCCESS)
        result = region_export(allocation->source, &enclosed->fds[0]);
    enclosed->count = result == 0;
    return result;
}

static int note_borrower(pid_t pid) {
    for (size_t i = 0; i < ties.borrower_count; i++)
        if (ties.borrowers[i] == pid)
            return 0;
    TRY(array_reserve(&ties.borrowers, &ties.borrower_capacity, ties.borrower_count + 1,
                      sizeof *ties.borrowers));
    ties.borrowers[ties.borrower_count++] = pid;
    return 0;
}

static int check_turn(const struct loan_request *asked) {
    bool same_job = asked->job && asked->job == ties.job;
    if (asked->only_asks)
        return same_job ? 0 : fail(OUTCOME_REFUSED, NOT_STOPPED);
    if (ties.lending == LENDING_OPEN || (ties.lending == LENDING_TO_JOB && same_job))
        return 0;
    if (ties.lending == LENDING_ASLEEP && asked->job)
        return fail(OUTCOME_REFUSED, "it is suspended; resume it first, or both together");
    if (!asked->job)
        gate_rouse("a process that opens its memory");
    return fail(OUTCOME_RETRY, "it is stopped");
}

int lend(const struct loan_request *asked, struct loan *ret_loan, struct parcel *enclosed) {
    LOCK_SCOPE(&ties.lock);
    const struct tie *tie = tie_find(&asked->ticket, NULL);
    if (!tie)
        return fail(OUTCOME_MISSING, "it has freed what it shared");
    TRY(check_turn(asked));
    if (asked->only_asks)
        return 0;
    const struct object *object = tie->object;
    int result = note_borrower((pid_t)asked->pid);
    memcpy(ret_loan->event, &tie->event, sizeof ret_loan->event);
    if (result == 0 && object->source) {
        ret_loan->size = object->record.memory.size;
        ret_loan->offset = object->record.handle - object->source->record.handle;
        ret_loan->region_size = object->source->record.memory.size;
        result = export_block(object, enclosed);
    }
    return result < 0 ? -OUTCOME_FAILED : 0; /* the borrower would wait on OUTCOME_RETRY */
}

/* No one can be added to the list meanwhile, since the process has stopped. */
static int ask_borrowers(uint64_t job, bool *ret_any_maps) {
    pthread_mutex_lock(&ties.lock);
    struct loan_request asked = {.ticket.secret = ties_secret(), .job = job};
    pthread_mutex_unlock(&ties.lock);
    *ret_any_maps = false;
    for (size_t i = ties.borrower_count; i-- > 0;) {
        struct loan answer = {0};
        int result = ties_ask(ties.borrowers[i], STEP_VOUCH, &asked, &answer, NULL);
        if (result < 0 && result != -OUTCOME_MISSING)
            return fail(-result, "it shares GPU memory or events with %s", failure_text());
        *ret_any_maps |= answer.is_in_use != 0;
        if (!answer.is_held)
            ties.borrowers[i] = ties.borrowers[--ties.borrower_count];
    }
    return 0;
}

int offers_check(uint64_t job) {
    return ask_borrowers(job, &(bool){false});
}

int offers_recall(uint64_t job) {
    uint64_t deadline_ns = monotonic_ns() + CONTROL_SILENCE_MS * NS_PER_MS;
    for (bool in_use;; sleep_ns(NS_PER_MS)) {
        TRY(ask_borrowers(job, &in_use));
        if (!in_use)
            return 0;
        if (monotonic_ns() > deadline_ns)
            return fail(OUTCOME_RETRY,
                        "timed out: another process has not let go of what it opened");
    }
}

bool offers_include(const struct object *region) {
    for (const struct object *block = region->dependents; block; block = block->in_source.next)
        if (block->record.type == RECORD_ALLOCATION && block->extra)
            return true;
    return false;
}

int offers_renew(void) {
    LOCK_SCOPE(&ties.lock);
    FOR_EACH_TIE(tie) {
        if (tie_is_loan(tie) || tie->object->source)
            continue;
        TRY(DRIVER_CALL(cuCtxSetCurrent, tie->object->owner->real));
        TRY(DRIVER_CALL(cuIpcGetEventHandle, &tie->event, tie->object->real));
    }
    return 0;
}
