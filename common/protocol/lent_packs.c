#include "common/protocol/lent_packs.h"

#include <errno.h>

#include "common/protocol/protocol.h"
#include "common/store/files.h"

void packs_let_go(struct snapshot *snapshot) {
    snapshot_unpin(snapshot);
    for (size_t i = 0; snapshot_pack_fd(snapshot, i); i++)
        (void)file_close(snapshot_pack_fd(snapshot, i));
}

int packs_lend(struct snapshot *snapshot) {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, ends) < 0)
        return -1;
    for (size_t next = 0; ends[0] >= 0 && snapshot_pack_fd(snapshot, next);) {
        struct fd_list batch = {0};
        while (batch.count < CONTROL_FDS_MAX && snapshot_pack_fd(snapshot, next))
            batch.fds[batch.count++] = *snapshot_pack_fd(snapshot, next++);
        if (control_send(ends[1], "", 1, &batch, 0) < 0)
            close_pointed(&ends[0]);
    }
    close_pointed(&ends[1]);
    return ends[0];
}

/* It only peeks, so that a shortage of descriptors loses none of them. */
int packs_borrow(struct snapshot *snapshot, int socket) {
    int error = setsockopt(socket, SOL_SOCKET, SO_PEEK_OFF, &(int){0}, sizeof(int)) < 0 ? errno : 0;
    for (size_t next = 0; !error && snapshot_pack_fd(snapshot, next);) {
        CLEANUP(fd_list_close) struct fd_list batch = {0};
        (void)control_receive(socket, &(char){0}, 1, &batch, MSG_PEEK);
        for (size_t i = 0; !error && i < CONTROL_FDS_MAX && snapshot_pack_fd(snapshot, next); i++) {
            int fd = i < batch.count ? file_adopt(batch.fds[i]) : -EMFILE;
            batch.fds[i] = -1;
            *snapshot_pack_fd(snapshot, next++) = fd;
            error = -MIN(fd, 0);
        }
    }
    if (error)
        packs_let_go(snapshot);
    return error ? fail_errno(error, "cannot take over the files of the snapshot") : 0;
}
