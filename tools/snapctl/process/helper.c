#include "tools/snapctl/process/helper.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

#include "common/settings/settings.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/progress.h"
#include "tools/snapctl/client/operation.h"
#include "tools/snapctl/process/dump.h"
#include "tools/snapctl/process/job_root.h"

/* For the signal to reach the rest of the job, whose go-betweens must not be taken for its own. */
#define SETTLE_MS 50

struct errand {
    enum errand_kind kind;
    pid_t pid, sender;
    uint64_t ticket;
    int signal;
    const char *tag;
};

static int read_errand(int argc, char **argv, struct errand *ret_errand) {
    uint64_t numbers[ERRAND_WORD_COUNT] = {0};
    if (argc != ERRAND_WORD_COUNT)
        return fail(OUTCOME_USAGE, "this snapctl does not match the process's libgpusnap");
    for (int word = ERRAND_WORD_NAME + 1; word < ERRAND_WORD_TAG; word++)
        TRY(parse_size(argv[word], &numbers[word]));
    *ret_errand = (struct errand){
        .kind = (enum errand_kind)numbers[ERRAND_WORD_KIND],
        .pid = (pid_t)numbers[ERRAND_WORD_PID],
        .sender = (pid_t)numbers[ERRAND_WORD_SENDER],
        .ticket = numbers[ERRAND_WORD_TICKET],
        .signal = (int)numbers[ERRAND_WORD_SIGNAL],
        .tag = argv[ERRAND_WORD_TAG],
    };
    return 0;
}

/* It starts with every signal blocked, and with those ignored that the program ignored. A scheduler
 * may send the trigger to all that it finds, so criu inherits the ignoring of that. */
static void reset_signals(int trigger) {
    for (int number = 1; number < NSIG; number++)
        (void)signal(number, number == trigger || number == SIGPIPE ? SIG_IGN : SIG_DFL);
    sigset_t none;
    sigemptyset(&none);
    (void)sigprocmask(SIG_SETMASK, &none, NULL);
}

static void await_adoption(void) {
    while (getppid() == getsid(0) && getppid() > 1)
        sleep_ns(NS_PER_MS);
}

/* One line on the program's stderr, in the library's manner. */
__attribute__((format(printf, 2, 3))) static void say(enum log_level level, const char *format,
                                                      ...) {
    enum log_level wanted = LEVEL_WARN;
    va_list arguments;
    va_start(arguments, format);
    AUTO_FREE char *text = text_vformat(format, arguments);
    va_end(arguments);
    AUTO_FREE char *line = text_one_line(text);
    AUTO_FREE char *printable = text_printable(line);
    if (setting_get("GPUSNAP_LOG"))
        (void)parse_log_level(setting_get("GPUSNAP_LOG"), &wanted);
    if (level <= wanted)
        (void)dprintf(STDERR_FILENO, "gpusnap: %s\n", printable);
}

static int dump(const struct errand *errand, pid_t root, struct snapshot_info *ret_info) {
    struct dump_options options = {
        .root = root,
        .tag = *errand->tag ? errand->tag : NULL,
        .leave_running = errand->kind == ERRAND_DUMP,
        .timeout_ms = ERRAND_TIMEOUT_MS,
    };
    struct dumped dumped = {0};
    int result = dump_tree(&options, &dumped);
    *ret_info = dumped.info;
    return result;
}

static int resume(pid_t pid) {
    AUTO_JOB struct job job = job_new(ERRAND_TIMEOUT_MS);
    TRY(job_add_tree(&job, pid));
    return operation_run(&job, OPERATION_RESUME);
}

static int tell(const struct errand *errand, int result, const char *text) {
    AUTO_JOB struct job job = job_new(ERRAND_TIMEOUT_MS);
    job.request.told.ticket = errand->ticket;
    job.request.told.outcome = (uint32_t)-result;
    (void)snprintf(job.request.told.text, sizeof job.request.told.text, "%s", text);
    struct process process;
    TRY(process_read(errand->pid, &process));
    TRY(job_add(&job, &process));
    return job_step(&job, NULL, STEP_TELL, ERRAND_TIMEOUT_MS);
}

static int answer_call(const struct errand *errand) {
    struct snapshot_info info = {0};
    int result =
        errand->kind == ERRAND_RESUME ? resume(errand->pid) : dump(errand, errand->pid, &info);
    if (result == 0 && errand->kind == ERRAND_DUMP_EXIT)
        return 0;
    return tell(errand, result, result < 0 ? failure_text() : info.id);
}

static bool has_gpu_state(pid_t root) {
    AUTO_JOB struct job job = job_new(ERRAND_TIMEOUT_MS);
    return job_add_tree(&job, root) != -OUTCOME_MISSING;
}

/* A job that ends one of its own processes is not being preempted. */
static bool is_own_business(const struct errand *errand, pid_t root) {
    bool ends = errand->signal == SIGTERM || errand->signal == SIGINT || errand->signal == SIGHUP ||
                errand->signal == SIGQUIT;
    return ends && errand->sender && errand->sender != errand->pid &&
           signalled_job_root(errand->sender) == root;
}

static void dump_once(const struct errand *errand, pid_t root) {
    uint64_t start_ns = monotonic_ns();
    bool exits = errand->kind == ERRAND_DUMP_EXIT;
    AUTO_CLOSE int lock = -1;
    if (!signalled_job_lock(root, exits, &lock))
        return;
    sleep_ns(SETTLE_MS * NS_PER_MS);
    if (!has_gpu_state(root)) {
        close_pointed(&lock);
        say(LEVEL_WARN, "signalled, but this job has no GPU state yet");
        return;
    }
    struct snapshot_info info;
    int result = dump(errand, root, &info);
    close_pointed(&lock); /* first, as whoever reads the line may signal again */
    if (result < 0)
        say(LEVEL_ERROR, "the signalled dump failed: %s", failure_text());
    else
        say(LEVEL_WARN, "dump %s: %s on the device, %s changed, %s stored in %.2f s%s", info.id,
            size_text(info.device_bytes).text, size_text(info.changed_bytes).text,
            size_text(info.stored_bytes).text, (double)(monotonic_ns() - start_ns) / NS_PER_S,
            exits ? "; ended" : "");
}

static int save(pid_t pid, bool suspends) {
    AUTO_JOB struct job job = job_new(ERRAND_TIMEOUT_MS);
    TRY(job_add_tree(&job, pid));
    TRY(operation_run(&job, suspends ? OPERATION_SUSPEND : OPERATION_SNAPSHOT));
    for (const struct member *member = job.members; member < job_end(&job); member++)
        say(LEVEL_WARN, "%s",
            saving_text(&member->reply.report.info, monotonic_ns() - job.start_ns, suspends).text);
    return 0;
}

static void save_tree(const struct errand *errand) {
    bool suspends = errand->kind == ERRAND_SUSPEND;
    if (!has_gpu_state(errand->pid))
        say(LEVEL_WARN, "signalled, but this job has no GPU state yet");
    else if (save(errand->pid, suspends) < 0)
        say(LEVEL_ERROR, "the signalled %s failed: %s", suspends ? "suspend" : "snapshot",
            failure_text());
}

static void answer_signal(const struct errand *errand) {
    /* Once the process has gone, nothing can be found in this folder, whoever gets its pid. */
    AUTO_FREE char *path = text_format("/proc/%d", errand->pid);
    AUTO_CLOSE int process = open(path, O_PATH | O_DIRECTORY | O_CLOEXEC);

    pid_t root = signalled_job_root(errand->pid);
    if (root && !is_own_business(errand, root))
        dump_once(errand, root);
    if (errand->kind == ERRAND_DUMP_EXIT && faccessat(process, "status", F_OK, 0) == 0)
        (void)sigqueue(errand->pid, errand->signal, (union sigval){ERRAND_HANDED_BACK});
}

int errand_main(int argc, char **argv) {
    struct errand errand;
    int result = read_errand(argc, argv, &errand);
    if (result < 0) {
        say(LEVEL_ERROR, "%s", failure_text());
        return -result;
    }
    reset_signals(errand.signal);
    await_adoption();
    progress_hide();
    if (!errand.signal)
        return -answer_call(&errand);
    if (errand.kind == ERRAND_SNAPSHOT || errand.kind == ERRAND_SUSPEND)
        save_tree(&errand);
    else
        answer_signal(&errand);
    return 0;
}
