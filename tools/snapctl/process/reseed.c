#include "tools/snapctl/process/reseed.h"

#include <errno.h>
#include <sys/random.h>

#include "common/base/failure.h"
#include "common/protocol/thread_signal.h"
#include "tools/snapctl/base/folder_listing.h"
#include "tools/snapctl/base/procfs.h"

static int signal_threads(pid_t pid, const siginfo_t *info) {
    AUTO_LISTING struct listing threads = listing_read(AT_FDCWD, process_path(pid, "task").text);
    int error = threads.count < 0 ? -threads.count : 0;
    for (int i = 0; i < threads.count && !error; i++)
        if (syscall(SYS_rt_tgsigqueueinfo, pid, strtol(threads.entries[i]->d_name, NULL, 10),
                    THREAD_SIGNAL, info) < 0)
            error = errno;
    return error ? fail_errno(error, "cannot have process %d reseed its random generators", pid)
                 : 0;
}

/* CRIU makes each process from its parent's main thread. */
int copy_signal_threads(pid_t pid, const siginfo_t *info) {
    if (thread_signal_is_caught(pid))
        TRY(signal_threads(pid, info));
    AUTO_FREE pid_t *children = process_children(pid);
    for (const pid_t *child = children; *child; child++)
        TRY(copy_signal_threads(*child, info));
    return 0;
}

int reseed_copy(pid_t root, bool is_new_instance) {
    uint64_t value;
    if (getrandom(&value, sizeof value, 0) < 0)
        return fail_errno(errno, "cannot draw a seed for the copy");
    value = (value & ~(uint64_t)VALUE_IS_NEW_INSTANCE) | VALUE_IS_COPY;
    siginfo_t info = {.si_signo = THREAD_SIGNAL, .si_code = SI_QUEUE};
    info.si_ptr = (void *)(is_new_instance ? value | VALUE_IS_NEW_INSTANCE : value);
    return copy_signal_threads(root, &info);
}
