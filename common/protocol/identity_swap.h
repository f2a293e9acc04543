/* How snapctl tells a copy that a database has another device or inode number than at the dump. It
 * queues the signal of thread_signal.h to every thread, ahead of the one that reseeds. */
#pragma once

#include <assert.h>
#include <signal.h>
#include <stdint.h>

#define IDENTITY_SWAP_CODE SI_MESGQ

/* Two identities trade places, so that no two files ever seem to be one. */
struct identity_swap {
    uint64_t inodes[2];
    uint32_t devices[2];
};

/* Its si_errno is a serial number, by which a process takes it only once. */
union identity_swap_signal {
    siginfo_t info;
    struct {
        int header[6]; /* up to si_pid and si_uid, which the kernel rewrites */
        struct identity_swap swap;
    };
};
static_assert(sizeof(struct identity_swap) <= 24, "the kernel passes on no more");

static inline void identity_swap_apply(const struct identity_swap *swap, uint64_t *device,
                                       uint64_t *inode) {
    for (int side = 0; side < 2; side++) {
        if (*device == swap->devices[side] && *inode == swap->inodes[side]) {
            *device = swap->devices[!side];
            *inode = swap->inodes[!side];
            return;
        }
    }
}
