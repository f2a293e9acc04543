#include "tools/snapctl/client/reach.h"

#include <sys/mman.h>
#include <unistd.h>

#include "common/protocol/protocol.h"
#include "tools/snapctl/base/folder_listing.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/preload.h"

#define PAUSE_NS (5 * NS_PER_MS)
#define RESTORE_NAME "gpusnap-restore"

static bool has_line(pid_t pid, const char *thread, const char *file, const char *text) {
    AUTO_FREE char *name = text_format("task/%s/%s", thread, file);
    AUTO_FREE char *line = process_find_line(pid, name, text);
    return line != NULL;
}

/* A thread that is ending loses its command line before its sockets close. */
bool reach_has_control_thread(pid_t pid) {
    AUTO_LISTING struct listing threads = listing_read(AT_FDCWD, process_path(pid, "task").text);
    for (int i = 0; i < threads.count; i++) {
        const char *thread = threads.entries[i]->d_name;
        if (has_line(pid, thread, "comm", CONTROL_THREAD_NAME "\n") &&
            has_line(pid, thread, "cmdline", ""))
            return true;
    }
    return false;
}

int reach_process(const struct process *process, uint64_t timeout_ms, int *ret_fd) {
    uint64_t deadline_ns = monotonic_ns() + timeout_ms * NS_PER_MS;
    for (;; sleep_ns(PAUSE_NS)) {
        uint64_t left_ms = (deadline_ns - MIN(monotonic_ns(), deadline_ns)) / NS_PER_MS;
        TRY(process_connect(process, left_ms, ret_fd));
        if (*ret_fd >= 0 || process_is_foreign(process) || !reach_has_control_thread(process->pid))
            return 0;
        if (!left_ms)
            return fail(OUTCOME_RETRY, "timed out: process %d is being dumped or restored",
                        process->pid);
    }
}

int reach_announce_restore(void) {
    return memfd_create(RESTORE_NAME, MFD_CLOEXEC);
}

static bool is_restoring(pid_t pid) {
    AUTO_FREE char *name = process_find_line(pid, "comm", "snapctl");
    if (!name || pid == getpid())
        return false;
    AUTO_LISTING struct listing fds = listing_read(AT_FDCWD, process_path(pid, "fd").text);
    for (int i = 0; i < fds.count; i++) {
        char path[64] = "";
        (void)!readlinkat(fds.fd, fds.entries[i]->d_name, path, sizeof path - 1);
        if (text_starts_with(path, "/memfd:" RESTORE_NAME " "))
            return true;
    }
    return false;
}

bool reach_sees_restore(const struct process_list *list, const struct process *root) {
    for (const struct process *each = list->items; each < list->items + list->count; each++)
        if ((process_is_under(list, each, root->pid) || process_is_under(list, root, each->pid)) &&
            is_restoring(each->pid))
            return true;
    return false;
}

/* In that order, since `run` goes from the first to the second, and the loader takes a moment. */
static bool is_of_gpusnap(pid_t pid) {
    if (process_is_snapctl(pid))
        return pid != getpid();
    AUTO_FREE char *preloads = process_variable(pid, "LD_PRELOAD");
    AUTO_FREE char *mapping = process_find_line(pid, "maps", "/" LIBRARY_NAME);
    return mapping || (preloads && strstr(preloads, LIBRARY_NAME));
}

bool reach_sees_gpusnap(pid_t root) {
    CLEANUP(process_list_free) struct process_list list = {0};
    KEEPING_FAILURE((void)process_list_read(&list));
    for (const struct process *each = list.items; each < list.items + list.count; each++)
        if (process_is_under(&list, each, root) && is_of_gpusnap(each->pid))
            return true;
    return false;
}
