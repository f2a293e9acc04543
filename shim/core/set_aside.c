#include "shim/core/set_aside.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include "common/base/util.h"

static int duplicate_above_limit(int fd, const struct rlimit *limit) {
    struct rlimit raised = {limit->rlim_max, limit->rlim_max}, before, meanwhile;
    if (limit->rlim_cur == limit->rlim_max || prlimit(0, RLIMIT_NOFILE, &raised, &before) < 0)
        return -1;
    int above = fcntl(fd, F_DUPFD_CLOEXEC, (int)before.rlim_cur);
    if (prlimit(0, RLIMIT_NOFILE, &before, &meanwhile) == 0 &&
        meanwhile.rlim_cur != raised.rlim_cur) /* another thread has set it */
        (void)setrlimit(RLIMIT_NOFILE, &meanwhile);
    return above;
}

bool descriptor_set_aside(int *fd) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    LOCK_SCOPE(&lock);
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) < 0 || (rlim_t)*fd < limit.rlim_cur / 8)
        return true;
    int above = duplicate_above_limit(*fd, &limit);
    if (above < 0)
        return (rlim_t)*fd < limit.rlim_cur / 2;
    (void)close(*fd);
    *fd = above;
    return true;
}
