#include "tools/snapctl/remote/rclone.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/progress.h"
#include "tools/snapctl/base/spawn.h"
#include "tools/snapctl/remote/staging.h"

#define WORDS_MAX 40
#define POLL_MS 100
#define STOP_MS 300
#define GRACE_MS 1000 /* it takes time to start, and reports only now and then */
#define READ_SIZE (64 * KIB)
#define EXIT_NO_FOLDER 3
#define EXIT_TEMPORARY 5

static const char *const common_words[] = {
    "--use-json-log",       "--stats=200ms", "--stats-log-level=NOTICE",
    "--ask-password=false", "--retries=2",   "--low-level-retries=3",
};

/* The starts of settings that people keep for other work, and that would make rclone skip files or
 * checks, print credentials, or say nothing. All others are left to it. */
static const char *const dropped_settings[] = {
    "BACKUP_DIR",  "COMPARE_DEST", "COPY_DEST",  "DRY_RUN",
    "DUMP",        "EXCLUDE",      "FILES_FROM", "FILTER",
    "IGNORE_",     "IMMUTABLE",    "INCLUDE",    "INPLACE",
    "LOG_",        "MAX_AGE",      "MAX_DEPTH",  "MAX_SIZE",
    "MIN_AGE",     "INTERACTIVE",  "MIN_SIZE",   "PROGRESS",
    "QUIET",       "SIZE_ONLY",    "STATS",      "SUFFIX",
    "SYSLOG",      "UPDATE",       "VERBOSE",    "ERROR_ON_NO_TRANSFER",
    "HASH_FILTER",
};

/* rclone ends with one status for most errors, so only its message tells which are transient. */
static const char *const transient_errors[] = {
    "connection refused", "connection reset",   "broken pipe",       "no such host",
    "unreachable",        "no route to host",   "i/o timeout",       "timeout awaiting",
    "handshake timeout",  "deadline exceeded",  "dial tcp",          ": EOF",
    "unexpected EOF",     "request send fail",  "send request fail", "no space left",
    "quota exceeded",     "ServiceUnavailable", "SlowDown",          "InternalError",
};

/* What its `crypt` says of a file that has rotted, or that has another password. */
static const char *const decryption_errors[] = {
    "failed to authenticate decrypted block",
    "truncated block header",
    "too short to be encrypted",
    "bad magic string",
};

struct stream {
    int fd;
    char *text; /* ends with a NUL */
    size_t size, capacity;
};

struct run {
    const struct rclone *rclone;
    struct gauge gauge;
    pid_t pid;
    struct stream output, log;
    uint64_t work, progress_ns; /* a sum that moves when rclone does, and when it last did */
    char *message;
    int message_rank;
};

/* Given a moment, it deletes the files that it has half written. */
static void stop(pid_t pid) {
    (void)kill(pid, SIGTERM);
    for (unsigned waited_ms = 0; waited_ms < STOP_MS; waited_ms++, sleep_ns(NS_PER_MS))
        if (waitpid(pid, NULL, WNOHANG) != 0)
            return;
    (void)kill(pid, SIGKILL);
    (void)waitpid(pid, NULL, 0);
}

static void run_end(struct run *run) {
    if (run->pid > 0)
        stop(run->pid);
    close_pointed(&run->output.fd);
    close_pointed(&run->log.fd);
    free(run->output.text);
    free(run->log.text);
    free(run->message);
    progress_clear();
}

static bool is_dropped(const char *entry) {
    if (!text_starts_with(entry, "RCLONE_"))
        return false;
    for (size_t i = 0; i < COUNT_OF(dropped_settings); i++)
        if (text_starts_with(entry + strlen("RCLONE_"), dropped_settings[i]))
            return true;
    return false;
}

static char **make_environment(void) {
    size_t count = 0, kept = 0;
    while (environ[count])
        count++;
    char **entries = allocate(count + 1, sizeof *entries);
    for (size_t i = 0; i < count; i++)
        if (!is_dropped(environ[i]))
            entries[kept++] = environ[i];
    return entries;
}

/* In the child. Returns only if it fails. What it writes to a folder is as private as a store. */
static void exec_rclone(const char **line, char **environment, int output, int log) {
    sigset_t none;
    sigemptyset(&none);
    (void)sigprocmask(SIG_SETMASK, &none, NULL);
    umask(0077);
    int nothing = open("/dev/null", O_RDONLY | O_CLOEXEC);
    if (dup2(nothing, STDIN_FILENO) >= 0 && dup2(output, STDOUT_FILENO) >= 0 &&
        dup2(log, STDERR_FILENO) >= 0)
        execvpe(line[0], (char **)line, environment);
}

static int make_pipe(int *ret_reading, int *ret_writing) {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) < 0)
        return fail_errno(errno, "cannot make a pipe for rclone");
    *ret_reading = ends[0];
    *ret_writing = ends[1];
    return 0;
}

static int start(struct run *run, const char *const *words) {
    const char *line[WORDS_MAX] = {run->rclone->program, *words++};
    size_t count = 2;
    for (size_t i = 0; i < COUNT_OF(common_words); i++)
        line[count++] = common_words[i];
    while (*words)
        line[count++] = *words++;
    AUTO_FREE char **environment = make_environment();
    AUTO_CLOSE int output = -1, log = -1, exec_error_in = -1, exec_error_out = -1;
    TRY(make_pipe(&run->output.fd, &output));
    TRY(make_pipe(&run->log.fd, &log));
    TRY(make_pipe(&exec_error_in, &exec_error_out));

    (void)signal(SIGCHLD, SIG_DFL); /* were it ignored, the exit status would be lost */
    run->pid = spawn_fork();
    int error = -run->pid;
    if (run->pid == 0) {
        exec_rclone(line, environment, output, log);
        error = errno;
        _exit(write(exec_error_out, &error, sizeof error) < 0 ? 126 : 127);
    }
    close_pointed(&exec_error_out);
    if (run->pid > 0 && read(exec_error_in, &error, sizeof error) <= 0)
        return 0;
    if (error == ENOENT)
        return fail(OUTCOME_FAILED,
                    "there is no program '%s'; install rclone, or name it with --rclone or "
                    "GPUSNAP_RCLONE",
                    line[0]);
    return fail_errno(error, "cannot run rclone as '%s'", line[0]);
}

/* Keeps the first error, which is the cause of the others; failing that, the last other message. */
static void note_message(struct run *run, int rank, const char *object, const char *text) {
    if (!text || !*text || rank < run->message_rank || (rank && rank == run->message_rank))
        return;
    free(run->message);
    run->message = object && *object ? text_format("%s: %s", object, text) : must(strdup(text));
    run->message_rank = rank;
}

static void take_log_line(struct run *run, const char *line) {
    AUTO_JSON json_t *entry = json_loads(line, 0, NULL);
    const json_t *stats = json_object_get(entry, "stats");
    if (!stats) {
        const char *level = json_string_value(json_object_get(entry, "level"));
        bool is_error = level && (strcmp(level, "error") == 0 || strcmp(level, "critical") == 0 ||
                                  strcmp(level, "fatal") == 0);
        note_message(run, is_error, json_string_value(json_object_get(entry, "object")),
                     entry ? json_string_value(json_object_get(entry, "msg")) : line);
        return;
    }
    uint64_t bytes = json_number(stats, "bytes");
    uint64_t work = bytes + json_number(stats, "checks") + json_number(stats, "transfers") +
                    json_number(stats, "listed");
    if (work != run->work)
        run->progress_ns = monotonic_ns();
    run->work = work;
    if (run->gauge.total_bytes)
        progress_show(run->gauge.label, run->gauge.start_bytes + bytes, run->gauge.total_bytes);
}

static void take_log(struct run *run) {
    char *line = run->log.text;
    for (char *end; (end = strchr(line, '\n')); line = end + 1) {
        *end = '\0';
        take_log_line(run, line);
    }
    run->log.size = strlen(line);
    memmove(run->log.text, line, run->log.size + 1);
}

static int read_some(struct stream *stream) {
    TRY(array_reserve(&stream->text, &stream->capacity, stream->size + READ_SIZE + 1, 1));
    ssize_t size = read(stream->fd, stream->text + stream->size, READ_SIZE);
    if (size == 0 || (size < 0 && errno != EINTR))
        close_pointed(&stream->fd);
    stream->size += (size_t)MAX(size, 0);
    stream->text[stream->size] = '\0';
    return 0;
}

static char *message_of(const struct run *run) {
    AUTO_FREE char *line = text_one_line(run->message ? run->message : "it gave no reason");
    for (char *tab = line; (tab = strchr(tab, '\t'));)
        *tab = ' ';
    return remote_address_censor(run->rclone->address, line);
}

static int fail_to_wait(const struct run *run) {
    AUTO_FREE char *message = run->message_rank ? message_of(run) : NULL;
    return fail(OUTCOME_RETRY, "timed out: nothing has moved to or from %s for %s%s%s",
                run->rclone->address->name, duration_text(run->rclone->timeout_ms * NS_PER_MS).text,
                message ? "; rclone said: " : "", message ? message : "");
}

/* Reads until rclone has ended and said all. A child of its own, like ssh, may keep the pipes. */
static int follow(struct run *run, int *ret_status) {
    for (run->progress_ns = monotonic_ns();;) {
        TRY(staging_check_interruption());
        if (run->rclone->is_cancelled)
            return fail(OUTCOME_FAILED, "the transfer was cancelled");
        bool is_silent = run->output.fd < 0 && run->log.fd < 0;
        if (run->pid && waitpid(run->pid, ret_status, WNOHANG) != 0) /* or another thread has */
            run->pid = 0;
        struct pollfd fds[] = {{run->output.fd, POLLIN, 0}, {run->log.fd, POLLIN, 0}};
        int ready = poll(fds, COUNT_OF(fds), !run->pid ? 0 : is_silent ? 1 : POLL_MS);
        if (ready == 0 && !run->pid)
            return 0;
        if (fds[0].revents) {
            TRY(read_some(&run->output));
            run->progress_ns = monotonic_ns();
        }
        if (fds[1].revents) {
            TRY(read_some(&run->log));
            take_log(run);
        }
        if ((monotonic_ns() - run->progress_ns) / NS_PER_MS > run->rclone->timeout_ms + GRACE_MS)
            return fail_to_wait(run);
    }
}

static int check_status(const struct run *run, int status) {
    const char *name = run->rclone->address->name;
    if (WIFSIGNALED(status))
        return fail(OUTCOME_FAILED, "rclone was ended by signal %d while it worked on %s",
                    WTERMSIG(status), name);
    int code = WEXITSTATUS(status);
    if (code == 0)
        return 0;
    enum outcome outcome = code == EXIT_NO_FOLDER   ? OUTCOME_MISSING
                           : code == EXIT_TEMPORARY ? OUTCOME_RETRY
                                                    : OUTCOME_FAILED;
    for (size_t i = 0; run->message && i < COUNT_OF(transient_errors); i++)
        if (strstr(run->message, transient_errors[i]))
            outcome = OUTCOME_RETRY;
    for (size_t i = 0; run->message && i < COUNT_OF(decryption_errors); i++)
        if (strstr(run->message, decryption_errors[i]))
            outcome = OUTCOME_DAMAGED;
    AUTO_FREE char *message = message_of(run);
    return fail(outcome, "rclone failed on %s: %s", name, message);
}

int rclone_run(const struct rclone *rclone, const char *const *words, struct gauge gauge,
               char **ret_output) {
    CLEANUP(run_end) struct run run = {rclone, gauge, .output.fd = -1, .log.fd = -1};
    int status = 0;
    if (!gauge.total_bytes)
        progress_show_wait(gauge.label);
    TRY(start(&run, words));
    TRY(follow(&run, &status));
    TRY(check_status(&run, status));
    if (ret_output)
        *ret_output = run.output.text ? TAKE(run.output.text) : must(strdup(""));
    return 0;
}
