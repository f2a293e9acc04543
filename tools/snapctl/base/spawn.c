#include "tools/snapctl/base/spawn.h"

#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/procfs.h"

struct attempt {
    const struct spawn *spawn;
    posix_spawn_file_actions_t actions;
    pid_t pid;
    int error; /* as posix_spawn() gives it */
    const char *step;
};

/* With no sbin, criu does not spend its start on running iptables, which nothing here needs. */
static const char *const environment[] = {"PATH=/usr/local/bin:/usr/bin:/bin", NULL};

static int choose_namespaces(const struct spawn *spawn) {
    if (spawn->as_an_init)
        return unshare(CLONE_NEWPID) < 0 ? errno : 0;
    if (!spawn->beside)
        return 0;
    AUTO_CLOSE int fd = open(process_path(spawn->beside, "ns/pid").text, O_RDONLY | O_CLOEXEC);
    return fd < 0 || setns(fd, CLONE_NEWPID) < 0 ? errno : 0;
}

/* One that is where an earlier one must go takes a spare number first. Gives an errno. */
static int plan_descriptors(const struct spawn *spawn, posix_spawn_file_actions_t *actions) {
    int count = (int)spawn->fd_count, spare = SPAWN_FIRST_FD + count, error = 0;
    for (int i = 0; i < count; i++)
        spare = MAX(spare, spawn->fds[i] + 1);
    for (int i = 0, next = spare; i < count && !error; i++)
        if (spawn->fds[i] < SPAWN_FIRST_FD + i)
            error = posix_spawn_file_actions_adddup2(actions, spawn->fds[i], next++);
    for (int fd = STDOUT_FILENO; fd <= STDERR_FILENO && !error; fd++)
        error = posix_spawn_file_actions_adddup2(actions, spawn->output, fd);
    for (int i = 0; i < count && !error; i++)
        error = posix_spawn_file_actions_adddup2(
            actions, spawn->fds[i] < SPAWN_FIRST_FD + i ? spare++ : spawn->fds[i],
            SPAWN_FIRST_FD + i);
    if (!error)
        error = posix_spawn_file_actions_addopen(actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    if (!error && !spawn->inherits)
        error = posix_spawn_file_actions_addclosefrom_np(actions, SPAWN_FIRST_FD + count);
    return error;
}

/* Runs on a thread of its own, which takes the namespaces with it when it ends. */
static void *start(void *argument) {
    struct attempt *attempt = argument;
    const struct spawn *spawn = attempt->spawn;
    attempt->step = "pass descriptors to";
    attempt->error = plan_descriptors(spawn, &attempt->actions);
    if (attempt->error)
        return NULL;
    attempt->step = "get a PID namespace for";
    attempt->error = choose_namespaces(spawn);
    if (attempt->error)
        return NULL;

    /* What we ignore stays ignored: a scheduler may send the trigger signal to every process. */
    sigset_t none, endings;
    sigemptyset(&none);
    sigemptyset(&endings);
    sigaddset(&endings, SIGCHLD);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigdefault(&attributes, &endings);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGDEF | POSIX_SPAWN_SETSIGMASK |
                                              (spawn->inherits ? 0 : POSIX_SPAWN_SETSID));
    attempt->step = "run";
    attempt->error =
        posix_spawn(&attempt->pid, spawn->path, &attempt->actions, &attributes,
                    (char **)spawn->words, spawn->inherits ? environ : (char **)environment);
    posix_spawnattr_destroy(&attributes);
    return NULL;
}

int spawn(const struct spawn *spawn, pid_t *ret_pid) {
    struct attempt attempt = {.spawn = spawn};
    posix_spawn_file_actions_init(&attempt.actions);
    pthread_t thread;
    int result = thread_start(&thread, start, &attempt);
    if (result == 0)
        pthread_join(thread, NULL);
    posix_spawn_file_actions_destroy(&attempt.actions);
    TRY(result);
    if (attempt.error)
        return fail_errno(attempt.error, "cannot %s %s", attempt.step, spawn->words[0]);
    *ret_pid = attempt.pid;
    return 0;
}

int spawn_and_wait(struct spawn how, char ret_output[FAILURE_TEXT_MAX], int *status) {
    AUTO_CLOSE int output = how.output = memfd_create("output", MFD_CLOEXEC);
    if (output < 0)
        return fail_errno(errno, "cannot make a file in memory");
    pid_t pid;
    TRY(spawn(&how, &pid));
    (void)TEMP_FAILURE_RETRY(waitpid(pid, status, 0));
    ssize_t length = pread(output, ret_output, FAILURE_TEXT_MAX - 1, 0);
    ret_output[MAX(length, 0)] = '\0';
    return 0;
}

pid_t spawn_fork(void) {
    pid_t parent = getpid(), child = fork();
    if (child == 0 && (prctl(PR_SET_PDEATHSIG, SIGKILL) < 0 || getppid() != parent))
        _exit(OUTCOME_FAILED);
    return child < 0 ? -errno : child;
}

bool is_executable(const char *path) {
    struct stat status;
    return path && stat(path, &status) == 0 && S_ISREG(status.st_mode) && access(path, X_OK) == 0;
}

char *program_find(const char *name) {
    AUTO_FREE char *folders = must(strdup(getenv("PATH") ?: "/bin:/usr/bin"));
    for (char *rest = folders, *folder; (folder = strsep(&rest, ":"));) {
        AUTO_FREE char *file = text_format("%s/%s", *folder ? folder : ".", name);
        if (is_executable(file))
            return TAKE(file);
    }
    return NULL;
}

int spawn_snapctl(const char *const *words) {
    char output[FAILURE_TEXT_MAX];
    int status = 0;
    TRY(spawn_and_wait((struct spawn){"/proc/self/exe", words, .inherits = true}, output, &status));
    if (!status)
        return 0;
    const char *cause = "snapctl was killed, or crashed";
    for (char *rest = output, *line; (line = strtok_r(rest, "\n", &rest));)
        if (text_starts_with(line, "snapctl: "))
            cause = line + strlen("snapctl: ");
    return fail(WIFEXITED(status) ? WEXITSTATUS(status) : OUTCOME_FAILED, "%s", cause);
}
