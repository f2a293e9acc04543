#include "common/control/protocol.h"

#include <inttypes.h>

#include "common/base/util.h"

union rights {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(CONTROL_FDS_MAX * sizeof(int))];
};

void parcel_close(struct parcel *parcel) {
    while (parcel->count)
        close_pointed(&parcel->fds[--parcel->count]);
}

ssize_t control_send(int socket, const void *message, size_t size, const struct parcel *parcel,
                     int flags) {
    union rights rights = {0};
    struct msghdr whole = {.msg_iov = &(struct iovec){(void *)message, size}, .msg_iovlen = 1};
    if (parcel && parcel->count) {
        size_t bytes = parcel->count * sizeof(int);
        rights.header = (struct cmsghdr){CMSG_LEN(bytes), SOL_SOCKET, SCM_RIGHTS};
        memcpy(rights.bytes + CMSG_LEN(0), parcel->fds, bytes);
        whole.msg_control = &rights;
        whole.msg_controllen = CMSG_SPACE(bytes);
    }
    return sendmsg(socket, &whole, flags | MSG_NOSIGNAL);
}

ssize_t control_receive(int socket, void *message, size_t size, struct parcel *ret_parcel,
                        int flags) {
    union rights rights;
    struct msghdr whole = {.msg_iov = &(struct iovec){message, size},
                           .msg_iovlen = 1,
                           .msg_control = &rights,
                           .msg_controllen = ret_parcel ? sizeof rights : 0};
    ssize_t received = recvmsg(socket, &whole, flags | MSG_TRUNC | MSG_CMSG_CLOEXEC);
    if (received > 0 && ret_parcel && whole.msg_controllen &&
        rights.header.cmsg_type == SCM_RIGHTS) {
        parcel_close(ret_parcel);
        ret_parcel->count = (rights.header.cmsg_len - CMSG_LEN(0)) / sizeof(int);
        memcpy(ret_parcel->fds, rights.bytes + CMSG_LEN(0), ret_parcel->count * sizeof(int));
    }
    return received;
}

socklen_t control_address(uint64_t pid_namespace, pid_t pid, struct sockaddr_un *ret_address) {
    *ret_address = (struct sockaddr_un){.sun_family = AF_UNIX};
    int length = snprintf(ret_address->sun_path + 1, sizeof ret_address->sun_path - 1,
                          "gpusnap/%" PRIu64 "/%d", pid_namespace, (int)pid);
    return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length);
}

uint64_t control_stop_slice_ms(unsigned attempt) {
    return (uint64_t)250 << (attempt < 8 ? attempt : 8);
}
