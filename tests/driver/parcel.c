#include "tests/driver/parcel.h"

#include <sys/socket.h>

struct envelope {
    struct iovec label;
    struct msghdr message;
    _Alignas(struct cmsghdr) char rights[CMSG_SPACE(2 * sizeof(int))];
};

static void envelope_init(struct envelope *envelope, struct parcel *parcel, size_t fd_count) {
    *envelope = (struct envelope){.label = {&parcel->label, sizeof parcel->label},
                                  .message = {.msg_iov = &envelope->label,
                                              .msg_iovlen = 1,
                                              .msg_control = envelope->rights,
                                              .msg_controllen = CMSG_LEN(fd_count * sizeof(int))}};
}

int parcel_wrap(struct parcel *parcel) {
    int ends[2], fds[] = {parcel->contents, parcel->claim};
    if (socketpair(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0, ends) < 0)
        return -1;
    size_t count = parcel->claim < 0 ? 1 : 2;
    struct envelope envelope;
    envelope_init(&envelope, parcel, count);
    struct cmsghdr header = {CMSG_LEN(count * sizeof *fds), SOL_SOCKET, SCM_RIGHTS};
    memcpy(envelope.rights, &header, sizeof header);
    memcpy(envelope.rights + CMSG_LEN(0), fds, count * sizeof *fds);
    if (sendmsg(ends[0], &envelope.message, 0) < 0)
        close_pointed(&ends[1]);
    close_pointed(&ends[0]);
    return ends[1];
}

bool parcel_peek(int fd, struct parcel *parcel) {
    struct envelope envelope;
    envelope_init(&envelope, parcel, 2);
    ssize_t size = recvmsg(fd, &envelope.message, MSG_PEEK | MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    const struct cmsghdr *header = size < 0 ? NULL : CMSG_FIRSTHDR(&envelope.message);
    if (!header || header->cmsg_type != SCM_RIGHTS)
        return false;
    int fds[] = {-1, -1};
    memcpy(fds, envelope.rights + CMSG_LEN(0), header->cmsg_len - CMSG_LEN(0));
    parcel->contents = fds[0];
    parcel->claim = fds[1];
    return size == sizeof parcel->label && !(envelope.message.msg_flags & (MSG_TRUNC | MSG_CTRUNC));
}

void parcel_close(struct parcel *parcel) {
    close_pointed(&parcel->contents);
    close_pointed(&parcel->claim);
}
