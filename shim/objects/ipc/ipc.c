#include "shim/objects/ipc/ipc.h"

#include <errno.h>
#include <sys/stat.h>

#include "common/base/util.h"
#include "shim/objects/ipc/descriptor.h"

struct ipc ipc = {.lock = PTHREAD_MUTEX_INITIALIZER};

uint64_t ipc_secret(void) {
    static uint64_t secret;
    if (!secret)
        secret = realtime_ns();
    return secret;
}

struct shared *ipc_find(const struct ipc_handle *ipc_handle, const struct object *holder) {
    struct ipc_key key = {*ipc_handle, holder};
    struct shared *shared = NULL;
    HASH_FIND(hh, ipc.all, &key, sizeof key, shared);
    return shared;
}

struct shared *ipc_new(const struct ipc_handle *ipc_handle, struct object *object, bool is_import) {
    struct shared *shared = calloc(1, sizeof *shared);
    if (!shared)
        return NULL;
    const struct object *holder = object->owner ? object->owner : object;
    *shared = (struct shared){
        .key = {*ipc_handle, is_import ? holder : NULL}, .object = object, .opens = 1};
    HASH_ADD(hh, ipc.all, key, sizeof shared->key, shared);
    if (!shared->hh.tbl)
        free(TAKE(shared));
    object->extra = shared;
    return shared;
}

void ipc_forget(struct object *object) {
    struct shared *shared = object->extra;
    if (shared) {
        LOCK_SCOPE(&ipc.lock);
        HASH_DEL(ipc.all, shared);
        if (ipc_is_import(shared) && object->record.type == RECORD_PHYSICAL)
            descriptor_let_go(&shared->key.ipc_handle, object->serial);
    }
}

void ipc_set_exports(enum export_state export_state, uint64_t job) {
    LOCK_SCOPE(&ipc.lock);
    ipc.export_state = export_state;
    ipc.job = job;
}

bool ipc_has_imports(void) {
    LOCK_SCOPE(&ipc.lock);
    FOR_EACH_SHARED(shared)
        if (ipc_is_import(shared))
            return true;
    return false;
}

void ipc_describe(struct reasons *reasons) {
    LOCK_SCOPE(&ipc.lock);
    FOR_EACH_SHARED(shared)
        if (shared->object->record.type == RECORD_EVENT)
            reasons_add(reasons, BLOCKS_DRIVER, "events that are shared with another process");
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

int ipc_converse(pid_t pid, enum step step, const struct ipc_request *asked, struct reply *reply,
                 struct fd_list *ret_fds) {
    AUTO_CLOSE int socket = -1;
    AUTO_FREE struct request *request = calloc(1, sizeof *request);
    TRY(request && reply ? connect_to(pid, &socket) : fail(OUTCOME_FAILED, "out of host memory"));
    *request = (struct request){.version = CONTROL_VERSION, .step = step, .ipc_info = *asked};
    (void)control_send(socket, request, sizeof *request, NULL, 0); /* a refusal may be waiting */
    if (control_receive(socket, reply, sizeof *reply, ret_fds, 0) <= 0)
        return fail(OUTCOME_RETRY, "process %d does not answer", pid);
    return reply->outcome ? fail(reply->outcome, "process %d: %.900s", pid, reply->text) : 0;
}

int ipc_ask(pid_t pid, enum step step, const struct ipc_request *asked, struct ipc_info *ret_info,
            struct fd_list *ret_fds) {
    AUTO_FREE struct reply *reply = calloc(1, sizeof *reply);
    int result = ipc_converse(pid, step, asked, reply, ret_fds);
    if (reply)
        *ret_info = reply->ipc_info;
    return result;
}
