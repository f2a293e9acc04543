#include "tools/snapctl/process/reseed.h"

#include <errno.h>
#include <sys/random.h>

#include "common/base/failure.h"
#include "common/protocol/thread_signal.h"
#include "tools/snapctl/base/folder_listing.h"
#include "tools/snapctl/base/procfs.h"

static int signal_threads(pid_t pid, uint64_t value) {
    AUTO_LISTING struct listing threads = listing_read(AT_FDCWD, process_path(pid, "task").text);
    int error = threads.count < 0 ? -threads.count : 0;
    for (int i = 0; i < threads.count && !error; i++)
        if (thread_signal_send(pid, (pid_t)strtol(threads.entries[i]->d_name, NULL, 10), value) < 0)
            error = errno;
    return error ? fail_errno(error, "cannot have process %d reseed its random generators", pid)
                 : 0;
}

/* CRIU makes each process from its parent's main thread. */
static int signal_tree(pid_t pid, uint64_t value) {
    if (thread_signal_is_caught(pid))
        TRY(signal_threads(pid, value));
    AUTO_FREE pid_t *children = process_children(pid);
    for (const pid_t *child = children; *child; child++)
        TRY(signal_tree(*child, value));
    return 0;
}

int reseed_copy(pid_t root, bool is_new_instance) {
    uint64_t value;
    if (getrandom(&value, sizeof value, 0) < 0)
        return fail_errno(errno, "cannot draw a seed for the copy");
    value = (value & ~(uint64_t)VALUE_IS_NEW_INSTANCE) | VALUE_IS_COPY;
    return signal_tree(root, is_new_instance ? value | VALUE_IS_NEW_INSTANCE : value);
}
