#include "tools/snapctl/process/job_root.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/file.h>
#include <unistd.h>

#include "tools/snapctl/base/preload.h"
#include "tools/snapctl/base/procfs.h"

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
