#include "shim/control/helper_requests.h"

#include <signal.h>
#include <stdatomic.h>
#include <unistd.h>

#include "common/base/util.h"
#include "shim/control/helper_spawn.h"
#include "shim/core/settings.h"
#include "shim/gpusnap.h"

#define WATCH_MS 100 /* how often a waiting call makes sure that its snapctl lives */
#define ORPHANS_MAX 8
#define NO_SIGNAL (-1)

struct call {
    uint64_t id; /* 0 once it has ended */
    enum helper_kind kind;
    const char *tag;
    _Atomic pid_t pid; /* its snapctl's, once that runs */
    bool stays;        /* its thread is waiting for the go-between */
    uint32_t outcome;
    char text[FAILURE_TEXT_MAX];
};

static struct {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    uint64_t last_id;
    pid_t orphan;          /* the oldest snapctl that may not have been collected */
    unsigned orphan_count; /* from that one on */
    struct call programs, idle_threads;
} news = {.lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};

static atomic_bool is_detached;

/* The sender of a dump-exit signal that came while the process was detached. */
static _Atomic pid_t deferred = NO_SIGNAL;

/* Never freed, since the program may still be reading those of an earlier restore. */
static const char *const *_Atomic restored_values = (const char *const[]){NULL};

static bool spawn_signalled(enum helper_kind kind, pid_t sender) {
    static const char complaint[] = "gpusnap: the signalled dump failed: cannot start snapctl\n";
    struct helper helper = {
        .kind = kind, .signal = settings()->signal, .sender = sender, .tag = settings()->tag};
    _Atomic pid_t pid;
    if (spawn_snapctl(&helper, &pid) == 0)
        return true;
    (void)!write(STDERR_FILENO, complaint, sizeof complaint - 1);
    return false;
}

static bool spawn_deferred(void) {
    pid_t sender = atomic_exchange(&deferred, NO_SIGNAL);
    return sender == NO_SIGNAL || spawn_signalled(HELPER_DUMP_EXIT, sender);
}

/* A signal that comes during a dump may be caught in the image. It is not meant for the copies, so
 * it waits until this process proves to be the original. */
bool helper_start_signalled_dump(pid_t sender) {
    if (settings()->on_signal == ON_SIGNAL_DUMP)
        return is_detached || spawn_signalled(HELPER_DUMP, 0);
    if (!is_detached)
        return spawn_signalled(HELPER_DUMP_EXIT, sender);
    deferred = sender;
    return is_detached || spawn_deferred(); /* it may have been attached this instant */
}

bool helper_start_signalled_saving(uint64_t asked_ns) {
    bool suspends = settings()->on_signal == ON_SIGNAL_SUSPEND;
    struct helper helper = {.kind = suspends ? HELPER_SUSPEND : HELPER_SNAPSHOT,
                            .signal = settings()->signal,
                            .tag = "",
                            .asked_ns = asked_ns};
    _Atomic pid_t pid;
    return !is_detached && spawn_snapctl(&helper, &pid) == 0;
}

/* Call it with the lock held. */
static void end_call(struct call *call, uint32_t outcome, const char *text) {
    if (!call->id)
        return;
    call->id = 0;
    call->outcome = MIN(outcome, OUTCOME_MISSING);
    (void)snprintf(call->text, sizeof call->text, "%.*s", FAILURE_TEXT_MAX - 1, text);
    pthread_cond_broadcast(&news.changed);
}

static void await_news(void) {
    struct timespec until = realtime_after_ms(WATCH_MS);
    (void)pthread_cond_timedwait(&news.changed, &news.lock, &until);
}

/* CRIU could not stop its thread, and that snapctl is only waiting for the dump to end. */
static void end_call_that_stays(struct call *call, enum outcome outcome) {
    for (; call->stays; await_news()) {
        end_call(call, outcome, "the process is being dumped");
        if (call->pid > 0)
            (void)kill(call->pid, SIGKILL);
    }
}

void helper_note_detached(bool detached) {
    LOCK_SCOPE(&news.lock);
    is_detached = detached;
    if (detached) {
        end_call_that_stays(&news.programs, OUTCOME_RETRY);
        end_call_that_stays(&news.idle_threads, OUTCOME_DONE);
    }
    if (!detached && !spawn_deferred())
        (void)sigqueue(getpid(), settings()->signal, (union sigval){HELPER_HANDED_BACK});
    pthread_cond_broadcast(&news.changed);
}

static int keep_values(const char *values, size_t size) {
    size_t count = 0;
    for (size_t i = 0; i < size; i++)
        count += values[i] == '\0';
    const char **list = calloc(1, (count + 2) * sizeof *list + size);
    if (!list)
        return fail(OUTCOME_RETRY, "this copy is out of host memory for the values of --set");
    list[count + 1] = (const char *)restored_values; /* so that it is not taken for a leak */
    const char *value = size ? memcpy(list + count + 2, values, size) : NULL;
    for (size_t i = 0; i < count; i++, value += strlen(value) + 1)
        list[i] = value;
    restored_values = list;
    return 0;
}

void helper_note_restored(char *values, size_t size) {
    int result = keep_values(values, size);
    free(values);
    LOCK_SCOPE(&news.lock);
    deferred = NO_SIGNAL;
    is_detached = false;
    end_call(&news.programs, (uint32_t)-result, result < 0 ? failure_text() : "");
    end_call(&news.idle_threads, OUTCOME_DONE, "");
}

void helper_note_result(const struct request *request) {
    LOCK_SCOPE(&news.lock);
    uint64_t id = request->result.call_id;
    struct call *call = id == news.idle_threads.id ? &news.idle_threads : &news.programs;
    if (id == call->id || (id == HELPER_ANY_DUMP_CALL && helper_dumps(call->kind)))
        end_call(call, request->result.outcome, request->result.text);
}

const char *const *gpusnap_values(void) {
    return restored_values;
}

int helper_check(void) {
    if (getpid() == 1)
        return fail(OUTCOME_REFUSED,
                    "the program is pid 1, so snapctl cannot be started outside it; start it "
                    "under an init process, such as that of `docker run --init`");
    return spawn_prepare();
}

static bool would_stay_a_zombie(void) {
    if (news.orphan_count && kill(news.orphan, 0) < 0)
        news.orphan_count = 0;
    return news.orphan_count >= ORPHANS_MAX || spawn_has_library(1);
}

/* Call it with the lock held. snapctl needs that to report, before it ends. */
static int start_helper(struct call *call, struct helper *helper) {
    call->stays = helper->stays = !helper_dumps(helper->kind) && would_stay_a_zombie();
    if (helper->stays)
        pthread_mutex_unlock(&news.lock);
    int error = spawn_snapctl(helper, &call->pid);
    if (helper->stays)
        pthread_mutex_lock(&news.lock);
    else if (!error && news.orphan_count++ == 0)
        news.orphan = call->pid;
    call->stays = false;
    pthread_cond_broadcast(&news.changed);
    return error ? fail_errno(error, "cannot start snapctl") : 0;
}

static int run_helper(struct call *call, struct helper helper, char ret_id[SNAPSHOT_ID_SIZE]) {
    TRY(helper_dumps(helper.kind) ? helper_check() : spawn_prepare());
    LOCK_SCOPE(&news.lock);
    while (is_detached)
        await_news();
    *call = (struct call){.id = ++news.last_id, .kind = helper.kind, .tag = helper.tag};
    helper.call_id = call->id;
    helper.asked_ns = helper.asked_ns ?: monotonic_ns();
    int result = start_helper(call, &helper);
    while (result == 0 && call->id) {
        if (!is_detached && spawn_has_ended(call->pid)) /* in a copy, that pid means nothing */
            result = fail(OUTCOME_FAILED, "snapctl ended before it gave a result");
        else
            await_news();
    }
    call->id = 0;
    TRY(result);
    if (call->outcome != OUTCOME_DONE)
        return fail(call->outcome, "%s", call->text);
    (void)snprintf(ret_id, SNAPSHOT_ID_SIZE, "%.*s", SNAPSHOT_ID_SIZE - 1, call->text);
    return 0;
}

int helper_run(enum helper_kind kind, const char *tag, char ret_id[SNAPSHOT_ID_SIZE]) {
    static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
    LOCK_SCOPE(&turn);
    return run_helper(&news.programs, (struct helper){.kind = kind, .tag = tag}, ret_id);
}

int helper_run_for_idle_thread(enum helper_kind kind, uint64_t asked_ns) {
    return run_helper(&news.idle_threads,
                      (struct helper){.kind = kind, .tag = "", .asked_ns = asked_ns},
                      (char[SNAPSHOT_ID_SIZE]){0});
}

void helper_apply_call(struct request *request) {
    LOCK_SCOPE(&news.lock);
    const struct call *call = &news.programs;
    if (!call->id || !request->saving.asked_ns || request->saving.cause != CAUSE_REQUEST)
        return;
    if (call->kind == HELPER_SNAPSHOT && request->operation == OPERATION_SNAPSHOT)
        COPY_TEXT(request->tag, call->tag);
    if (call->kind == HELPER_SUSPEND)
        request->saving.wakes_on_use = false;
}

uint64_t helper_dump_call_id(void) {
    LOCK_SCOPE(&news.lock);
    return helper_dumps(news.programs.kind) ? news.programs.id : 0;
}

void helper_reset_in_child(void) {
    is_detached = false;
    deferred = NO_SIGNAL;
}
