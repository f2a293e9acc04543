#include "shim/control/helper_requests.h"

#include <signal.h>
#include <stdatomic.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/base/util.h"
#include "shim/control/helper_spawn.h"
#include "shim/core/settings.h"
#include "shim/gpusnap.h"

#define WATCH_MS 100 /* how often a waiting call makes sure that its snapctl lives */
#define NO_SIGNAL (-1)

static struct {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    uint64_t call_id;
    bool ended; /* the request with that id */
    uint32_t outcome;
    char text[FAILURE_TEXT_MAX];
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
    pid_t pid;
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

bool helper_start_signalled_saving(void) {
    bool suspends = settings()->on_signal == ON_SIGNAL_SUSPEND;
    struct helper helper = {.kind = suspends ? HELPER_SUSPEND : HELPER_SNAPSHOT,
                            .signal = settings()->signal,
                            .tag = ""};
    pid_t pid;
    return !is_detached && spawn_snapctl(&helper, &pid) == 0;
}

void helper_note_detached(bool detached) {
    LOCK_SCOPE(&news.lock);
    is_detached = detached;
    if (!detached && !spawn_deferred())
        (void)sigqueue(getpid(), settings()->signal, (union sigval){HELPER_HANDED_BACK});
    pthread_cond_broadcast(&news.changed);
}

/* Call it with the lock held. */
static void end_helper(uint32_t outcome, const char *text) {
    news.ended = true;
    news.outcome = MIN(outcome, OUTCOME_MISSING);
    (void)snprintf(news.text, sizeof news.text, "%.*s", FAILURE_TEXT_MAX - 1, text);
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
    end_helper((uint32_t)-result, result < 0 ? failure_text() : "");
}

void helper_note_result(const struct request *request) {
    LOCK_SCOPE(&news.lock);
    if (request->result.call_id == news.call_id && !news.ended)
        end_helper(request->result.outcome, request->result.text);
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

static void await_news(void) {
    struct timespec until = realtime_after_ms(WATCH_MS);
    (void)pthread_cond_timedwait(&news.changed, &news.lock, &until);
}

static int run_helper(enum helper_kind kind, const char *tag, char ret_id[SNAPSHOT_ID_SIZE]) {
    LOCK_SCOPE(&news.lock);
    while (is_detached)
        await_news();
    pid_t pid;
    news.ended = false;
    int error =
        spawn_snapctl(&(struct helper){.kind = kind, .call_id = ++news.call_id, .tag = tag}, &pid);
    if (error)
        return fail_errno(error, "cannot start snapctl");
    while (!news.ended) {
        if (!is_detached && spawn_has_ended(pid)) /* in a copy, that pid means nothing */
            return fail(OUTCOME_FAILED, "snapctl ended before it gave a result");
        await_news();
    }
    if (getpid() == 1 && kind == HELPER_RESUME) /* it has adopted that snapctl */
        (void)waitpid(pid, NULL, 0);
    if (news.outcome != OUTCOME_DONE)
        return fail(news.outcome, "%s", news.text);
    (void)snprintf(ret_id, SNAPSHOT_ID_SIZE, "%.*s", SNAPSHOT_ID_SIZE - 1, news.text);
    return 0;
}

int helper_run(enum helper_kind kind, const char *tag, char ret_id[SNAPSHOT_ID_SIZE]) {
    static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
    TRY(kind == HELPER_RESUME ? spawn_prepare() : helper_check());
    LOCK_SCOPE(&turn);
    return run_helper(kind, tag, ret_id);
}

void helper_reset_in_child(void) {
    is_detached = false;
    deferred = NO_SIGNAL;
}
