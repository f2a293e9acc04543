#include "shim/objects/ipc/ipc.h"

#include <errno.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/util.h"

struct ties ties = {.lock = PTHREAD_MUTEX_INITIALIZER};

uint64_t ties_secret(void) {
    static uint64_t secret;
    if (!secret)
        secret = realtime_ns();
    return secret;
}

struct tie *tie_find(const struct ticket *ticket, const struct object *context) {
    struct tie_key key = {*ticket, context};
    struct tie *tie = NULL;
    HASH_FIND(hh, ties.all, &key, sizeof key, tie);
    return tie;
}

struct tie *tie_new(const struct ticket *ticket, struct object *object, bool is_loan) {
    struct tie *tie = calloc(1, sizeof *tie);
    if (!tie)
        return NULL;
    *tie = (struct tie){
        .key = {*ticket, is_loan ? object->owner : NULL}, .object = object, .opens = 1};
    HASH_ADD(hh, ties.all, key, sizeof tie->key, tie);
    if (!tie->hh.tbl)
        free(TAKE(tie));
    object->extra = tie;
    return tie;
}

void tie_forget(struct object *object) {
    struct tie *tie = object->extra;
    if (tie) {
        LOCK_SCOPE(&ties.lock);
        HASH_DEL(ties.all, tie);
    }
}

void ties_set(enum lending lending, uint64_t job) {
    LOCK_SCOPE(&ties.lock);
    ties.lending = lending;
    ties.job = job;
}

bool ties_have_loans(void) {
    LOCK_SCOPE(&ties.lock);
    FOR_EACH_TIE(tie)
    if (tie_is_loan(tie))
        return true;
    return false;
}

void ties_describe(struct reasons *reasons) {
    LOCK_SCOPE(&ties.lock);
    FOR_EACH_TIE(tie)
    if (tie->object->record.type == RECORD_EVENT)
        reasons_add(reasons, BARS_DRIVER, "events that are shared with another process");
}

static int connect_to(pid_t pid, int *ret_socket) {
    struct stat pid_namespace;
    struct sockaddr_un address;
    struct ucred peer;
    struct timeval silence = {.tv_sec = CONTROL_SILENCE_MS / 1000};
    *ret_socket = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    if (*ret_socket < 0 || stat("/proc/self/ns/pid", &pid_namespace) < 0)
        return fail(OUTCOME_FAILED, "cannot reach process %d: %s", pid, strerror(errno));
    (void)setsockopt(*ret_socket, SOL_SOCKET, SO_RCVTIMEO, &silence, sizeof silence);
    (void)setsockopt(*ret_socket, SOL_SOCKET, SO_SNDTIMEO, &silence, sizeof silence);
    socklen_t size = control_address(pid_namespace.st_ino, pid, &address);
    if (connect(*ret_socket, (struct sockaddr *)&address, size) < 0)
        return errno == ECONNREFUSED
                   ? fail(OUTCOME_MISSING, "process %d has ended, or is in another PID namespace",
                          pid)
                   : fail(OUTCOME_RETRY, "cannot reach process %d: %s", pid, strerror(errno));
    if (getsockopt(*ret_socket, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) < 0 ||
        peer.pid != pid)
        return fail(OUTCOME_FAILED, "another process has taken the socket of process %d", pid);
    return 0;
}

int ties_ask(pid_t pid, enum step step, const struct loan_request *asked, struct loan *ret_loan,
             struct parcel *ret_parcel) {
    AUTO_CLOSE int socket = -1;
    AUTO_FREE struct request *request = calloc(1, sizeof *request);
    AUTO_FREE struct reply *reply = calloc(1, sizeof *reply);
    TRY(request && reply ? connect_to(pid, &socket) : fail(OUTCOME_FAILED, "out of host memory"));
    *request = (struct request){.version = CONTROL_VERSION, .step = step, .loan = *asked};
    (void)control_send(socket, request, sizeof *request, NULL, 0); /* a refusal may be waiting */
    if (control_receive(socket, reply, sizeof *reply, ret_parcel, 0) <= 0)
        return fail(OUTCOME_RETRY, "process %d does not answer", pid);
    *ret_loan = reply->loan;
    return reply->outcome ? fail(reply->outcome, "process %d: %.900s", pid, reply->text) : 0;
}
