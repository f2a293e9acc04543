#include "common/protocol/protocol.h"

#include <inttypes.h>

#include "common/base/util.h"

#define TERMINATE(text) ((text)[sizeof(text) - 1] = '\0')

union rights {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(CONTROL_FDS_MAX * sizeof(int))];
};

int ranks_add(struct ranks *ranks, pid_t pid) {
    if (ranks_have(ranks, pid))
        return 0;
    if (ranks->count == CONTROL_RANKS_MAX)
        return fail(OUTCOME_REFUSED, "its job has over %d processes", CONTROL_RANKS_MAX);
    ranks->pids[ranks->count++] = pid;
    return 0;
}

void fd_list_close(struct fd_list *fd_list) {
    while (fd_list->count)
        close_pointed(&fd_list->fds[--fd_list->count]);
}

ssize_t control_send(int socket, const void *message, size_t size, const struct fd_list *fd_list,
                     int flags) {
    union rights rights = {0};
    struct msghdr whole = {.msg_iov = &(struct iovec){(void *)message, size}, .msg_iovlen = 1};
    if (fd_list && fd_list->count) {
        size_t bytes = fd_list->count * sizeof(int);
        rights.header = (struct cmsghdr){CMSG_LEN(bytes), SOL_SOCKET, SCM_RIGHTS};
        memcpy(rights.bytes + CMSG_LEN(0), fd_list->fds, bytes);
        whole.msg_control = &rights;
        whole.msg_controllen = CMSG_SPACE(bytes);
    }
    return sendmsg(socket, &whole, flags | MSG_NOSIGNAL);
}

ssize_t control_receive(int socket, void *message, size_t size, struct fd_list *ret_fd_list,
                        int flags) {
    union rights rights;
    struct msghdr whole = {.msg_iov = &(struct iovec){message, size},
                           .msg_iovlen = 1,
                           .msg_control = &rights,
                           .msg_controllen = ret_fd_list ? sizeof rights : 0};
    ssize_t received = recvmsg(socket, &whole, flags | MSG_TRUNC | MSG_CMSG_CLOEXEC);
    if (received > 0 && ret_fd_list && whole.msg_controllen &&
        rights.header.cmsg_type == SCM_RIGHTS) {
        fd_list_close(ret_fd_list);
        ret_fd_list->count = (rights.header.cmsg_len - CMSG_LEN(0)) / sizeof(int);
        memcpy(ret_fd_list->fds, rights.bytes + CMSG_LEN(0), ret_fd_list->count * sizeof(int));
    }
    return received;
}

void control_bound_request(struct request *request) {
    TERMINATE(request->engine);
    TERMINATE(request->snapshot);
    TERMINATE(request->tag);
    TERMINATE(request->store);
    if (request->step == STEP_NOTIFY)
        TERMINATE(request->result.text);
    if (request->step == STEP_REPLAY)
        request->moves.count = MIN(request->moves.count, CONTROL_GPUS_MAX);
}

static void bound_flag(bool *flag) {
    *flag = *(const unsigned char *)flag != 0;
}

void control_bound_reply(struct reply *reply, enum step step) {
    TERMINATE(reply->text);
    if (reply->outcome > OUTCOME_MISSING)
        reply->outcome = OUTCOME_FAILED;
    if (step == STEP_STATS)
        return;
    if (step == STEP_TIES || step == STEP_RANKS) {
        reply->ranks.count = MIN(reply->ranks.count, CONTROL_RANKS_MAX);
        return;
    }
    if (step == STEP_STATUS) {
        TERMINATE(reply->status.state);
        TERMINATE(reply->status.engine);
        TERMINATE(reply->status.reasons);
        TERMINATE(reply->status.signal);
        TERMINATE(reply->status.snapshot);
        TERMINATE(reply->status.store);
        TERMINATE(reply->status.pool);
        return;
    }
    struct report *report = &reply->report;
    TERMINATE(report->engine);
    TERMINATE(report->info.id);
    TERMINATE(report->info.tag);
    TERMINATE(report->info.command);
    TERMINATE(report->info.device_name);
    TERMINATE(report->info.reasons);
    bound_flag(&report->info.for_suspend);
    bound_flag(&report->info.for_dump);
    bound_flag(&report->info.partial);
    report->gpu_need_count = MIN(report->gpu_need_count, CONTROL_GPUS_MAX);
    TERMINATE(report->info.engine);
    TERMINATE(report->info.driver_release);
    report->phase_count = MIN(report->phase_count, CONTROL_PHASES_MAX);
    for (size_t i = 0; i < report->phase_count; i++)
        TERMINATE(report->phases[i].name);
}

socklen_t control_address(uint64_t pid_namespace, pid_t pid, struct sockaddr_un *ret_address) {
    *ret_address = (struct sockaddr_un){.sun_family = AF_UNIX};
    int length = snprintf(ret_address->sun_path + 1, sizeof ret_address->sun_path - 1,
                          "gpusnap/%" PRIu64 "/%d", pid_namespace, (int)pid);
    return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length);
}

struct saving_text saving_text(const struct snapshot_info *info, uint64_t duration_ns,
                               bool suspended) {
    struct saving_text line;
    (void)snprintf(line.text, sizeof line.text,
                   "snapshot %s: %s on the device, %s changed, %s stored in %.2f s%s%s%.*s",
                   info->id, size_text(info->device_bytes).text,
                   size_text(info->changed_bytes).text, size_text(info->stored_bytes).text,
                   (double)duration_ns / NS_PER_S, suspended ? "; suspended" : "",
                   *info->reasons ? "; it cannot be replayed: " : "", FAILURE_TEXT_MAX,
                   info->reasons);
    return line;
}
