/* The admitted restore holds a lock on the file's first byte, and the file holds the time at which
 * that was last taken or renewed. A waiter holds a lock on the byte whose offset is the time at
 * which it came. Both end with their process. Those times are the wall clock's, which time
 * namespaces share. */
#include "tools/snapctl/gpu/restore_queue.h"

#include <errno.h>
#include <fcntl.h>

#include "common/base/failure.h"
#include "common/base/util.h"
#include "tools/snapctl/base/progress.h"

#define ADMITTED_BYTE 0
#define POLL_NS (5 * NS_PER_MS)
#define GRACE_NS (500 * NS_PER_MS) /* a waiter that lets so long pass may be stopped */

/* False only if another has it, so that a file without locks holds nobody up. */
static bool lock_byte(int file, off_t byte, short type) {
    struct flock lock = {.l_type = type, .l_start = byte, .l_len = 1};
    return fcntl(file, F_OFD_SETLK, &lock) == 0 || errno != EAGAIN;
}

/* Others' locks, from `start` up to `end`. The kernel names any one of them, not the first. */
static uint64_t count_locks(int file, off_t start, off_t end) {
    struct flock found = {.l_type = F_WRLCK, .l_start = start, .l_len = end - start};
    if (start >= end || fcntl(file, F_OFD_GETLK, &found) < 0 || found.l_type == F_UNLCK)
        return 0;
    off_t after = found.l_len ? found.l_start + found.l_len : end;
    return count_locks(file, start, found.l_start) + 1 + count_locks(file, after, end);
}

static void write_stamp(int file) {
    uint64_t stamp = realtime_ns();
    (void)pwrite_all(file, &stamp, sizeof stamp, 0);
}

void restore_queue_renew(const char *path) {
    AUTO_CLOSE int file = open(path, O_RDWR | O_CLOEXEC);
    if (count_locks(file, ADMITTED_BYTE, ADMITTED_BYTE + 1)) /* or no grace period would end */
        write_stamp(file);
}

int restore_queue_wait(const char *path, uint64_t timeout_ms, int *ret_lock) {
    const int file = *ret_lock = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    uint64_t seen = 0, stamp = 0, since_ns = monotonic_ns(), free_since_ns = since_ns;
    const off_t place = (off_t)realtime_ns();
    (void)lock_byte(file, place, F_RDLCK);
    for (;; sleep_ns(POLL_NS)) {
        bool is_held = count_locks(file, ADMITTED_BYTE, ADMITTED_BYTE + 1) > 0;
        uint64_t now = monotonic_ns();
        if (pread_all(file, &stamp, sizeof stamp, 0) == 0 && stamp != seen) {
            seen = stamp;
            since_ns = free_since_ns = now;
        }
        if (is_held) {
            free_since_ns = now;
            if ((now - since_ns) / NS_PER_MS > timeout_ms)
                return fail(OUTCOME_RETRY,
                            "timed out: another restore on this host is still under way");
        } else {
            /* A grace period for each waiter ahead keeps the order among those behind a stopped
             * one. */
            uint64_t ahead = count_locks(file, ADMITTED_BYTE + 1, place);
            if (now - free_since_ns >= ahead * GRACE_NS && lock_byte(file, ADMITTED_BYTE, F_WRLCK))
                break;
        }
        progress_show_wait("Waiting for other restores");
    }
    progress_clear();
    write_stamp(file);
    (void)lock_byte(file, place, F_UNLCK);
    return 0;
}
