/* CRIU cannot dump a tree that it is part of, and the program must meet no child that it did not
 * start. So a go-between starts snapctl and ends, which leaves snapctl an orphan. The go-between
 * has no exit signal: it raises no SIGCHLD, and the program's wait() does not see it.
 *
 * Whoever adopts an orphan at each sleep and wake may never collect them, as when pid 1 is `sleep`
 * or the program itself. There the go-between stays and does that, unless this is a dump or a
 * signal.
 *
 * Until snapctl runs, both share the program's memory, as after vfork. That takes the same time for
 * a process of any size, and runs no fork handlers. They may do nothing but make system calls. */
#include "shim/control/helper_spawn.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/base/failure.h"
#include "common/base/util.h"
#include "common/settings/parse_values.h"

#define STACK_BYTES (64 * KIB)
#define DIGITS_SIZE 21

/* Sanitizers would take the children of clone() for threads, or for forks. */
int __clone(int (*run)(void *), void *stack, int flags, void *argument, ...);

static char snapctl[PATH_MAX];
static char **environment; /* NULL until both are ready */

struct launch {
    _Alignas(16) char between_stack[STACK_BYTES], snapctl_stack[STACK_BYTES];
    char digits[HELPER_WORD_COUNT][DIGITS_SIZE];
    const char *words[HELPER_WORD_COUNT + 1];
    bool stays;
    _Atomic pid_t *pid;
    int error;
};

static bool find_in(const char *folder, const char *below) {
    char path[PATH_MAX];
    return snprintf(path, sizeof path, "%s/%s/snapctl", folder, below) < PATH_MAX &&
           access(path, X_OK) == 0 && realpath(path, snapctl);
}

/* The loader noted the library's folder before the program could change its own. */
static bool find_beside_library(void) {
    /* The last is its place in a build tree. */
    static const char *const places[] = {"../bin", "../../bin", "../tools/snapctl"};
    Dl_info info;
    void *library;
    char origin[PATH_MAX], path[2 * PATH_MAX], real_path[PATH_MAX];
    if (!dladdr1(snapctl, &info, &library, RTLD_DL_LINKMAP) ||
        dlinfo(library, RTLD_DI_ORIGIN, origin) < 0)
        return false;
    const char *slash = strrchr(info.dli_fname, '/');
    (void)snprintf(path, sizeof path, "%s/%s", origin, slash ? slash + 1 : info.dli_fname);
    const char *folder = realpath(path, real_path) ? dirname(real_path) : origin;
    for (size_t i = 0; i < COUNT_OF(places); i++)
        if (find_in(folder, places[i]))
            return true;
    return false;
}

static bool find_on_path(void) {
    const char *path = setting_get("PATH");
    AUTO_FREE char *folders = path ? strdup(path) : NULL;
    for (char *rest = folders, *folder; (folder = strsep(&rest, ":"));)
        if (*folder == '/' && find_in(folder, "."))
            return true;
    return false;
}

static bool sets(const char *entry, const char *variable) {
    return strncmp(entry, variable, strlen(variable)) == 0 && entry[strlen(variable)] == '=';
}

/* A copy, because the program may be changing its own when a signal comes. */
static char **copy_environment(void) {
    size_t count = 0, bytes = 0;
    for (; environ && environ[count]; count++)
        bytes += strlen(environ[count]) + 1;
    char **copy = calloc(1, (count + 1) * sizeof *copy + bytes);
    if (!copy)
        return NULL;
    char *text = (char *)(copy + count + 1);
    for (size_t i = 0, kept = 0; i < count; i++) {
        if (sets(environ[i], "LD_PRELOAD") || sets(environ[i], "GPUSNAP_ON_SIGNAL"))
            continue;
        copy[kept++] = text;
        text = stpcpy(text, environ[i]) + 1;
    }
    return copy;
}

static void prepare(void) {
    if (find_beside_library() || find_on_path())
        environment = copy_environment();
    else
        snapctl[0] = '\0';
}

int spawn_prepare(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    (void)pthread_once(&once, prepare);
    if (!snapctl[0])
        return fail(OUTCOME_FAILED, "cannot find snapctl, beside libgpusnap.so or on PATH; add its "
                                    "folder to the program's PATH");
    return environment ? 0 : fail_memory();
}

UNSANITIZED static void keep_only_stderr(void) {
    struct rlimit limit;
    if (syscall(SYS_close_range, STDERR_FILENO + 1, ~0U, 0) < 0 && /* new in Linux 5.9 */
        syscall(SYS_getrlimit, RLIMIT_NOFILE, &limit) == 0)
        for (rlim_t fd = STDERR_FILENO + 1; fd < limit.rlim_cur; fd++)
            (void)syscall(SYS_close, fd);
    (void)syscall(SYS_close, STDIN_FILENO);
    (void)syscall(SYS_close, STDOUT_FILENO);
}

UNSANITIZED static bool is_in_copy(void) {
    char name[sizeof INIT_NAME] = "";
    long fd = syscall(SYS_openat, AT_FDCWD, "/proc/1/cmdline", O_RDONLY | O_CLOEXEC);
    bool matches = syscall(SYS_read, fd, name, sizeof name) == sizeof name;
    for (size_t i = 0; i < sizeof name; i++)
        matches &= name[i] == INIT_NAME[i];
    return matches;
}

/* A copy may outlive the installation that its original knew, but its pid 1 is a snapctl. */
UNSANITIZED static int become_snapctl(void *argument) {
    struct launch *launch = argument;
    if (syscall(SYS_access, snapctl, X_OK) < 0 && is_in_copy())
        (void)syscall(SYS_execve, "/proc/1/exe", launch->words, environment);
    (void)syscall(SYS_execve, snapctl, launch->words, environment);
    launch->error = errno;
    return 0;
}

UNSANITIZED static int go_between(void *argument) {
    struct launch *launch = argument;
    (void)syscall(SYS_setsid);
    keep_only_stderr();
    pid_t pid = __clone(become_snapctl, launch->snapctl_stack + STACK_BYTES,
                        CLONE_VM | CLONE_VFORK | SIGCHLD, launch);
    *launch->pid = pid;
    if (pid < 0)
        launch->error = errno;
    else if (launch->error || launch->stays)
        (void)syscall(SYS_wait4, pid, NULL, __WALL, NULL);
    return 0;
}

static bool is_subreaper(void) {
    int on = 0;
    return prctl(PR_GET_CHILD_SUBREAPER, &on) == 0 && on;
}

bool spawn_adopts_orphans(void) {
    return getpid() == 1 || is_subreaper();
}

/* A subreaper would adopt snapctl, so it stops being one for that moment. */
static int run_go_between(struct launch *launch) {
    bool subreaper = !launch->stays && is_subreaper();
    if (subreaper)
        (void)prctl(PR_SET_CHILD_SUBREAPER, 0L);
    pid_t pid =
        __clone(go_between, launch->between_stack + STACK_BYTES, CLONE_VM | CLONE_VFORK, launch);
    int error = pid < 0 ? errno : launch->error;
    if (pid > 0)
        (void)syscall(SYS_wait4, pid, NULL, __WCLONE, NULL);
    if (subreaper)
        (void)prctl(PR_SET_CHILD_SUBREAPER, 1L);
    return error || *launch->pid > 0 ? error : ECHILD;
}

bool spawn_has_library(pid_t pid) {
    char path[32];
    (void)snprintf(path, sizeof path, "/proc/%d/maps", (int)pid);
    FILE *maps = fopen(path, "re");
    bool has_library = false;
    for (char line[PATH_MAX]; maps && !has_library && fgets(line, sizeof line, maps);)
        has_library = strstr(line, "/libgpusnap.so");
    if (maps)
        (void)fclose(maps);
    return has_library;
}

static void put_number(struct launch *launch, enum helper_word place, uint64_t number) {
    char *digit = &launch->digits[place][DIGITS_SIZE - 1];
    do
        *--digit = (char)('0' + number % 10);
    while (number /= 10);
    launch->words[place] = digit;
}

int spawn_snapctl(const struct helper *helper, _Atomic pid_t *ret_pid) {
    if (!environment)
        return ENOENT;
    struct launch *launch =
        mmap(NULL, sizeof *launch, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (launch == MAP_FAILED)
        return errno;
    launch->words[HELPER_WORD_NAME] = HELPER_NAME;
    put_number(launch, HELPER_WORD_KIND, helper->kind);
    put_number(launch, HELPER_WORD_PID, (uint64_t)getpid());
    put_number(launch, HELPER_WORD_CALL_ID, helper->call_id);
    put_number(launch, HELPER_WORD_SIGNAL, (uint64_t)helper->signal);
    put_number(launch, HELPER_WORD_SENDER, (uint64_t)helper->sender);
    launch->words[HELPER_WORD_TAG] = helper->tag;
    put_number(launch, HELPER_WORD_ASKED_NS, helper->asked_ns);
    launch->stays = helper->stays;
    launch->pid = ret_pid;
    *ret_pid = 0;

    /* No handler of the program's may run in the children. snapctl lifts this itself. */
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    int error = run_go_between(launch);
    (void)munmap(launch, sizeof *launch);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    return error;
}

/* A zombie has no program, and some containers' pid 1 never collects one. */
bool spawn_has_ended(pid_t pid) {
    char path[32], first;
    (void)snprintf(path, sizeof path, "/proc/%d/exe", (int)pid);
    return readlink(path, &first, 1) < 0 && errno == ENOENT;
}

bool spawn_has_children(void) {
    siginfo_t child;
    return waitid(P_ALL, 0, &child, WEXITED | WNOHANG | WNOWAIT | __WALL) == 0;
}
