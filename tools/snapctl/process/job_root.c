#include "tools/snapctl/process/job_root.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/file.h>
#include <unistd.h>

#include "tools/snapctl/base/preload.h"
#include "tools/snapctl/client/operation.h"
#include "tools/snapctl/client/ranks.h"

#define SIGNAL_BIT(signal) (1ULL << ((signal)-1))

static bool has_library(pid_t pid) {
    AUTO_FREE char *line = process_find_line(pid, "maps", "/" LIBRARY_NAME);
    return line != NULL;
}

/* For job control, a shell leads a process group, and keeps the terminal from stopping it. */
static bool is_interactive_shell(pid_t pid) {
    static const char field[] = "SigIgn:";
    const uint64_t stops = SIGNAL_BIT(SIGTSTP) | SIGNAL_BIT(SIGTTOU);
    AUTO_FREE char *line = process_find_line(pid, "status", field);
    uint64_t ignored = line ? strtoull(line + strlen(field), NULL, 16) : 0;
    return getpgid(pid) == pid && (ignored & stops) == stops;
}

static bool is_of_a_job(pid_t pid) {
    return pid != getppid() && has_library(pid) && !is_interactive_shell(pid) &&
           !process_is_snapctl(pid);
}

pid_t job_root_find(pid_t pid) {
    pid_t root = 0;
    for (struct process process; is_of_a_job(pid) && process_read(pid, &process) == 0;) {
        root = pid;
        pid = process.parent;
    }
    return root;
}

/* The first that is not below the root, or NULL. */
static const struct member *find_outside(const struct process_list *list, const struct job *job,
                                         pid_t root) {
    for (const struct member *member = job->members; member < job_end(job); member++)
        if (!process_is_under(list, &member->process, root))
            return member;
    return NULL;
}

int job_root_of_ranks(const struct job *ranks, pid_t *ret_root) {
    CLEANUP(process_list_free) struct process_list list = {0};
    TRY(process_list_read(&list));
    *ret_root = job_root_find(ranks->members->process.pid);
    for (const struct member *member = ranks->members; member < job_end(ranks); member++)
        if (!find_outside(&list, ranks, member->process.pid))
            *ret_root = member->process.pid;
    const struct member *outside = find_outside(&list, ranks, *ret_root);
    if (!outside)
        return 0;
    return fail(OUTCOME_REFUSED,
                "process %d is of the same job, but they have no common parent under gpusnap; "
                "start them all from one program, and dump that",
                outside->process.pid);
}

int job_root_check(const struct job *tree, pid_t root) {
    AUTO_JOB struct job ranks = job_new(job_left_ms(tree));
    for (const struct member *member = tree->members; member < job_end(tree); member++)
        TRY(job_add(&ranks, &member->process));
    TRY(job_add_ranks(&ranks));
    if (ranks.count <= tree->count)
        return 0;
    pid_t wider;
    if (job_root_of_ranks(&ranks, &wider) < 0)
        return fail(OUTCOME_REFUSED, "cannot dump process %d alone: %s", root, failure_text());
    return fail(OUTCOME_REFUSED,
                "cannot dump process %d without the other ranks of its job; dump process %d", root,
                wider);
}

/* This folder lasts exactly as long as the root does, and only its user can open it. */
bool job_root_lock(pid_t root, bool waits, int *ret_fd) {
    *ret_fd = open(process_path(root, "fd").text, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (flock(*ret_fd, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK)
        return true;
    if (waits)
        (void)flock(*ret_fd, LOCK_SH);
    close_pointed(ret_fd);
    return false;
}

int job_root_lock_calls(pid_t root) {
    int fd = open(process_path(root, "fdinfo").text, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    (void)flock(fd, LOCK_EX);
    return fd;
}
