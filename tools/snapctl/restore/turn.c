/* The turn is an flock, and the file holds the time at which that was last taken. A waiter's ticket
 * is a lock on the byte whose offset is the time at which it came. Both end with their process. */
#include "tools/snapctl/restore/turn.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/file.h>

#include "common/base/failure.h"
#include "common/base/util.h"
#include "tools/snapctl/print/progress.h"

#define POLL_NS (5 * NS_PER_MS)
#define COURTESY_NS (500 * NS_PER_MS) /* one who leaves the turn free so long may be stopped */

static void lock_ticket(int turn, off_t ticket, short type) {
    (void)fcntl(turn, F_OFD_SETLK, &(struct flock){.l_type = type, .l_start = ticket, .l_len = 1});
}

static bool is_anyone_ahead(int turn, off_t ticket) {
    struct flock earlier = {.l_type = F_WRLCK, .l_len = ticket};
    return fcntl(turn, F_OFD_GETLK, &earlier) == 0 && earlier.l_type != F_UNLCK;
}

int turn_take(const char *path, uint64_t timeout_ms, int *ret_turn) {
    const int turn = *ret_turn = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    uint64_t seen = 0, stamp = 0, since_ns = monotonic_ns(), free_since_ns = 0;
    const off_t ticket = (off_t)since_ns;
    lock_ticket(turn, ticket, F_RDLCK);
    for (;; sleep_ns(POLL_NS)) {
        bool is_held = flock(turn, LOCK_EX | LOCK_NB) < 0 && errno == EWOULDBLOCK;
        uint64_t now = monotonic_ns();
        if (pread_all(turn, &stamp, sizeof stamp, 0) == 0 && stamp != seen) {
            seen = stamp;
            since_ns = now;
            free_since_ns = 0;
        }
        if (!is_held) {
            free_since_ns = free_since_ns ? free_since_ns : now;
            if (!is_anyone_ahead(turn, ticket) || now - free_since_ns > COURTESY_NS)
                break;
            (void)flock(turn, LOCK_UN);
        } else if ((now - since_ns) / NS_PER_MS > timeout_ms) {
            return fail(OUTCOME_RETRY,
                        "timed out: another restore on this host is still under way");
        }
        progress_show_wait("Waiting for other restores");
    }
    progress_clear();
    stamp = realtime_ns();
    (void)pwrite_all(turn, &stamp, sizeof stamp, 0);
    lock_ticket(turn, ticket, F_UNLCK);
    return 0;
}
