#include "tools/snapctl/process/nvml_close.h"

#include <linux/futex.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "common/protocol/nvml_close_request.h"
#include "tools/snapctl/base/caller.h"
#include "tools/snapctl/base/output.h"

static bool is_request(const struct file_ref *ref) {
    return ref->fd >= 0 && strcmp(ref->target, "/memfd:" NVML_REQUEST_NAME) == 0;
}

/* The program may have swapped it for a file that shows more to root. Only memory has seals. */
static int open_request(const struct file_ref *ref) {
    int fd = open_as_caller(ref->link, 0);
    if (caller && fcntl(fd, F_GET_SEALS) < 0)
        close_pointed(&fd);
    return fd;
}

static struct nvml_request read_request(int fd) {
    struct nvml_request request = {0};
    if (pread(fd, &request, sizeof request - 1, 0) < 0)
        return (struct nvml_request){0};
    return request;
}

int nvml_check(const struct tree *tree, const struct process *process) {
    const struct file_ref *ref = tree_find(tree, process, is_request);
    if (!ref)
        return NVML_UNUSED;
    AUTO_CLOSE int fd = open_request(ref);
    struct nvml_request request = read_request(fd);
    AUTO_FREE char *call = text_one_line(request.blocker);
    if (*call)
        return fail(OUTCOME_REFUSED,
                    "what process %d has from %s cannot be made again, so have it shut NVML down "
                    "before the dump",
                    process->pid, call);
    return request.is_closed ? NVML_CLOSED : NVML_OPEN;
}

static bool has_closed(int fd) {
    if (flock(fd, LOCK_EX | LOCK_NB) < 0)
        return false;
    void *futex = mmap(NULL, sizeof(struct nvml_request), PROT_READ, MAP_SHARED, fd, 0);
    (void)syscall(SYS_futex, futex, FUTEX_WAKE, 1);
    (void)munmap(futex, sizeof(struct nvml_request));
    return read_request(fd).is_closed;
}

int nvml_close(const struct tree *tree, const struct job *job, struct nvml_locks *locks) {
    locks->fds = allocate(tree->processes.count, sizeof *locks->fds);
    for (size_t i = 0; i < tree->processes.count; i++) {
        const struct process *process = &tree->processes.items[i];
        const struct file_ref *ref = tree_find(tree, process, is_request);
        if (!ref || job_has_member(job, process->pid))
            continue;
        int fd = open_request(ref);
        if (fd < 0) /* it has ended */
            continue;
        locks->fds[locks->count++] = fd;
        uint64_t deadline_ns = monotonic_ns() + job->timeout_ms * NS_PER_MS + NS_PER_S;
        while (!has_closed(fd) && access(ref->link, F_OK) == 0) {
            if (monotonic_ns() > deadline_ns)
                return fail(OUTCOME_RETRY, "process %d: timed out: it does not close NVML",
                            process->pid);
            sleep_ns(NS_PER_MS);
        }
    }
    return 0;
}

void nvml_release(struct nvml_locks *locks) {
    while (locks->count)
        close_pointed(&locks->fds[--locks->count]);
    free(TAKE(locks->fds));
}
