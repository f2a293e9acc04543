/* Legacy IPC. The driver cannot share VMM memory that way, and its handles of events would not
 * outlast a replay. So a handle names a process and an object, and whoever opens it asks that
 * process, over its control socket. After a resume it asks again. */
#pragma once

#include <stdatomic.h>

#define HASH_NONFATAL_OOM 1
#include <uthash.h>

#include "common/protocol/protocol.h"
#include "shim/core/blockers.h"
#include "shim/objects/object.h"

/* An allocation or an event that is offered to other processes, or borrowed from one. It is that
 * object's `extra`. */
struct tie {
    struct tie_key {
        struct ticket ticket;
        const struct object *context; /* that has opened a loan; NULL for an offer */
    } key;
    struct object *object;
    unsigned opens;         /* of a loan of memory */
    CUipcEventHandle event; /* of an offered event: the driver's handle now */
    UT_hash_handle hh;
};

static inline bool tie_is_loan(const struct tie *tie) {
    return tie->key.context != NULL;
}

#define NOT_STOPPED "it is not being stopped too; suspend, snapshot or dump a parent of both"

/* How the process answers those who would borrow. */
enum lending {
    LENDING_OPEN,
    LENDING_LATER,  /* it is stopped, or waking */
    LENDING_TO_JOB, /* it has loaded, and may yet undo that */
    LENDING_ASLEEP,
};

/* ipc.c. The lock is for all that is declared here, and the first four need it held. */
extern struct ties {
    pthread_mutex_t lock;
    struct tie *all;
    enum lending lending;
    uint64_t job;        /* of the operation under way, or 0 */
    bool loans_are_down; /* each will be asked for again before the program runs */
    uint64_t awaited;    /* the secret of a process that is being asked for a loan */
    pid_t *borrowers;    /* those that may still hold something */
    size_t borrower_count, borrower_capacity;
} ties;

#define FOR_EACH_TIE(tie) for (struct tie *tie = ties.all; tie; tie = tie->hh.next)

/* Tells this process from any other that has had its pid. */
uint64_t ties_secret(void);

struct tie *tie_find(const struct ticket *ticket, const struct object *context);

/* NULL if there is no memory. */
struct tie *tie_new(const struct ticket *ticket, struct object *object, bool is_loan);

void tie_forget(struct object *object);
void ties_set(enum lending lending, uint64_t job);
bool ties_have_loans(void);
void ties_describe(struct reasons *reasons);

/* Has another process take a step. `ret_parcel` may be NULL. OUTCOME_MISSING if it has ended. */
int ties_ask(pid_t pid, enum step step, const struct loan_request *asked, struct loan *ret_loan,
             struct parcel *ret_parcel);

/* export.c */

/* Puts the object's ticket in a handle. `event` is the driver's handle, if it has one. */
CUresult ipc_export(struct object *object, uint64_t id, const CUipcEventHandle *event,
                    char ret_handle[CU_IPC_HANDLE_SIZE]);

/* Answers STEP_BORROW. */
int lend(const struct loan_request *asked, struct loan *ret_loan, struct parcel *enclosed);

/* The next four are for the engine. This refuses unless each borrower has stopped with us. */
int offers_check(uint64_t job);

/* Waits until they have all let go, since one that ran on would have the old memory. */
int offers_recall(uint64_t job);

bool offers_include(const struct object *region);

/* Makes them good again after a resume. */
int offers_renew(void);

/* import.c */

/* Answers STEP_VOUCH. */
int vouch(const struct loan_request *asked, struct loan *ret_loan);

/* The rest is for the engine. This refuses unless each lender has stopped with us. */
int loans_check(uint64_t job);

int loans_tear_down(void);

/* Waits for each lender to load. */
int loans_renew(uint64_t job, const atomic_bool *cancelled);
