/* The side of legacy IPC that opens handles. */
#include <unistd.h>

#include "common/base/util.h"
#include "hooks.h"
#include "shim/core/gate.h"
#include "shim/core/settings.h"
#include "shim/objects/context/context.h"
#include "shim/objects/ipc/ipc.h"
#include "shim/objects/memory/allocation.h"

#define POLL_MS 2

/* One at a time, so that memory that is opened twice is mapped once. */
static pthread_mutex_t opening_lock = PTHREAD_MUTEX_INITIALIZER;

static struct ticket ticket_in(const char handle[CU_IPC_HANDLE_SIZE]) {
    struct ticket ticket;
    memcpy(&ticket, handle, sizeof ticket);
    return ticket;
}

static int ask_lender(const struct ticket *ticket, uint64_t job, struct loan *ret_loan,
                      struct parcel *ret_parcel) {
    struct loan_request asked = {.ticket = *ticket, .pid = (uint64_t)getpid(), .job = job};
    TRY(ties_ask((pid_t)ticket->pid, STEP_BORROW, &asked, ret_loan, ret_parcel));
    if (ticket->kind == TICKET_MEMORY && !ret_parcel->count)
        return fail(OUTCOME_FAILED, "this process has no descriptor to spare");
    return 0;
}

static int open_event(const struct loan *loan, CUevent *ret_real) {
    CUipcEventHandle handle;
    memcpy(&handle, loan->event, sizeof handle);
    return DRIVER_CALL(cuIpcOpenEventHandle, ret_real, handle);
}

static int take_event(struct object *context, const struct loan *loan, struct object **ret_event) {
    struct object draft = {
        .record = {.type = RECORD_EVENT,
                   .event.flags = CU_EVENT_INTERPROCESS | CU_EVENT_DISABLE_TIMING},
        .owner = context};
    TRY(open_event(loan, (CUevent *)&draft.real));
    *ret_event = object_add(&draft);
    return *ret_event ? 0 : fail_memory();
}

static int take_memory(struct object *context, const struct loan *loan, int fd,
                       struct object **ret_allocation) {
    CUmemGenericAllocationHandle memory;
    struct object *region = NULL;
    TRY(arena_open() ? 0 : fail(OUTCOME_FAILED, "the arena could not be reserved"));
    TRY(DRIVER_CALL(cuMemImportFromShareableHandle, &memory, (void *)(intptr_t)fd,
                    CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR));
    CUresult status = region_create_on((CUdevice)context->record.context.device, loan->region_size,
                                       memory, &region);
    (void)driver.cuMemRelease(memory);
    TRY(driver_check(status, "mapping it"));
    *ret_allocation = allocation_borrow(context, region, loan->offset, loan->size);
    return *ret_allocation ? 0 : fail_memory();
}

/* Gives the handle or the address if it is open already, and otherwise tells vouch() of it. */
static void *reopen(const struct ticket *ticket, const struct object *context) {
    LOCK_SCOPE(&ties.lock);
    struct tie *tie = ticket->kind == TICKET_MEMORY ? tie_find(ticket, context) : NULL;
    ties.awaited = tie ? 0 : ticket->secret;
    if (tie)
        tie->opens++;
    return tie ? object_handle(tie->object) : NULL;
}

/* Sets *ret_waits if the lender cannot answer yet. */
static int try_to_open(const struct ticket *ticket, struct object *context, void **ret_opened,
                       bool *ret_waits) {
    LOCK_SCOPE(&opening_lock);
    if ((*ret_opened = reopen(ticket, context)))
        return 0;
    CLEANUP(parcel_close) struct parcel parcel = {0};
    struct loan loan;
    struct object *object = NULL;
    int result = ask_lender(ticket, 0, &loan, &parcel);
    *ret_waits = result == -OUTCOME_RETRY;
    if (result == 0)
        result = ticket->kind == TICKET_MEMORY ? take_memory(context, &loan, parcel.fds[0], &object)
                                               : take_event(context, &loan, &object);
    *ret_opened = object ? object_handle(object) : NULL;
    pthread_mutex_lock(&ties.lock);
    if (object && !tie_new(ticket, object, true))
        obstacle_note(OBSTACLE_NO_MEMORY, "a loan");
    ties.awaited = 0;
    pthread_mutex_unlock(&ties.lock);
    return result;
}

static CUresult open_ticket(const struct ticket *ticket, void **ret_opened) {
    if (!ret_opened)
        return CUDA_ERROR_INVALID_VALUE;
    for (;;) {
        struct object *context = context_current();
        bool waits = false;
        if (!context || ticket->pid == (uint64_t)getpid())
            return CUDA_ERROR_INVALID_CONTEXT;
        if (try_to_open(ticket, context, ret_opened, &waits) == 0)
            return CUDA_SUCCESS;
        if (!waits) {
            say(LEVEL_WARN, "cannot open a CUDA IPC handle: %s", failure_text());
            return CUDA_ERROR_INVALID_HANDLE;
        }
        /* Outside the gate, because this process may be about to stop with the lender. */
        gate_leave();
        sleep_ns(POLL_MS * NS_PER_MS);
        CUresult status = gate_enter_again();
        if (status != CUDA_SUCCESS)
            return status;
    }
}

static CUresult open_memory(CUresult (*call)(CUdeviceptr *, CUipcMemHandle, unsigned),
                            CUdeviceptr *address, CUipcMemHandle handle, unsigned flags) {
    struct ticket ticket = ticket_in(handle.reserved);
    if (ticket.kind == TICKET_MEMORY)
        return flags & ~(unsigned)CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
                   ? CUDA_ERROR_INVALID_VALUE
                   : open_ticket(&ticket, (void **)address);
    CUresult status = call(address, handle, flags);
    if (status == CUDA_SUCCESS)
        obstacle_add(OBSTACLE_IMPORTED, *address, "cuIpcOpenMemHandle");
    return status;
}

CUresult hook_cuIpcOpenMemHandle(CUdeviceptr *pdptr, CUipcMemHandle handle, unsigned int Flags) {
    return open_memory(driver.cuIpcOpenMemHandle, pdptr, handle, Flags);
}

CUresult hook_cuIpcOpenMemHandle_v2(CUdeviceptr *pdptr, CUipcMemHandle handle, unsigned int Flags) {
    return open_memory(driver.cuIpcOpenMemHandle_v2, pdptr, handle, Flags);
}

CUresult hook_cuIpcOpenEventHandle(CUevent *phEvent, CUipcEventHandle handle) {
    struct ticket ticket = ticket_in(handle.reserved);
    if (ticket.kind == TICKET_EVENT)
        return open_ticket(&ticket, (void **)phEvent);
    CUresult status = driver.cuIpcOpenEventHandle(phEvent, handle);
    if (status == CUDA_SUCCESS) {
        obstacle_note(OBSTACLE_SHARED_BY_DRIVER, "cuIpcOpenEventHandle");
        *phEvent = outward(*phEvent);
    }
    return status;
}

/* Like a free, the last close waits for queued work. */
CUresult hook_cuIpcCloseMemHandle(CUdeviceptr dptr) {
    if (!arena_holds(dptr))
        return driver.cuIpcCloseMemHandle(dptr);
    struct object *allocation = allocation_at(dptr);
    struct tie *tie = allocation ? allocation->extra : NULL;
    if (!tie || !tie_is_loan(tie))
        return CUDA_ERROR_INVALID_VALUE;
    CUresult status = tie->opens == 1 ? context_wait(allocation->owner, 0) : CUDA_SUCCESS;
    LOCK_SCOPE(&opening_lock);
    if (--tie->opens == 0 && status != CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)
        object_remove(allocation);
    return status == CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED ? CUDA_SUCCESS : status;
}

int vouch(const struct loan_request *asked, struct loan *ret_loan) {
    LOCK_SCOPE(&ties.lock);
    ret_loan->is_held = ties.awaited == asked->ticket.secret;
    FOR_EACH_TIE(tie)
    ret_loan->is_held |= tie_is_loan(tie) && tie->key.ticket.secret == asked->ticket.secret;
    ret_loan->is_in_use = ret_loan->is_held && !ties.loans_are_down;
    if (!ret_loan->is_in_use || (asked->job && asked->job == ties.job))
        return 0;
    return fail(OUTCOME_REFUSED, NOT_STOPPED);
}

/* The gate is closed, so only this thread adds or ends ties. */

/* An event whose lender has destroyed it will never be recorded there again, so any event will do.
 */
static bool ends_with(struct tie *tie, int result) {
    struct object *object = tie->object;
    if (result != -OUTCOME_MISSING || object->source)
        return false;
    tie_forget(object);
    free(atomic_exchange(&object->extra, NULL));
    return true;
}

int loans_check(uint64_t job) {
    for (struct tie *tie = ties.all, *next; tie; tie = next) {
        struct loan_request asked = {.ticket = tie->key.ticket, .job = job, .only_asks = true};
        struct loan loan;
        next = tie->hh.next;
        int result = tie_is_loan(tie)
                         ? ties_ask((pid_t)asked.ticket.pid, STEP_BORROW, &asked, &loan, NULL)
                         : 0;
        if (result < 0 && !ends_with(tie, result))
            return fail(OUTCOME_REFUSED,
                        "it has opened GPU memory or an event of another's, and %s",
                        failure_text());
    }
    return 0;
}

static void mark_loans(bool are_down) {
    LOCK_SCOPE(&ties.lock);
    ties.loans_are_down = are_down;
}

int loans_tear_down(void) {
    FOR_EACH_TIE(tie)
    if (tie_is_loan(tie) && tie->object->source && !tie->object->source->torn_down)
        TRY(region_tear_down(tie->object->source));
    mark_loans(true);
    return 0;
}

/* The lender may have made its event again, whatever engine this process used. */
static int renew(struct tie *tie, uint64_t job, const atomic_bool *cancelled) {
    CLEANUP(parcel_close) struct parcel parcel = {0};
    struct object *object = tie->object;
    struct loan loan;
    int result;
    while ((result = ask_lender(&tie->key.ticket, job, &loan, &parcel)) == -OUTCOME_RETRY &&
           !*cancelled)
        sleep_ns(POLL_MS * NS_PER_MS);
    if (result < 0)
        return ends_with(tie, result)
                   ? 0
                   : fail(OUTCOME_REFUSED, "cannot open what it had of another's again: %s",
                          failure_text());
    TRY(DRIVER_CALL(cuCtxSetCurrent, object->owner->real));
    if (object->source)
        return region_import(object->source, parcel.fds[0]);

    CUevent real = NULL;
    TRY(open_event(&loan, &real));
    (void)driver.cuEventDestroy_v2(object->real);
    object_tear_down(object);
    return object_revive(object, real);
}

int loans_renew(uint64_t job, const atomic_bool *cancelled) {
    mark_loans(false);
    for (struct tie *tie = ties.all, *next; tie; tie = next) {
        next = tie->hh.next;
        if (tie_is_loan(tie))
            TRY(renew(tie, job, cancelled));
    }
    return 0;
}
