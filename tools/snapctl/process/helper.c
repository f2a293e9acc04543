#include "tools/snapctl/process/helper.h"

#include <fcntl.h>
#include <signal.h>
#include <unistd.h>

#include "common/settings/parse_values.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/progress.h"
#include "tools/snapctl/client/operation.h"
#include "tools/snapctl/client/ranks.h"
#include "tools/snapctl/process/dump.h"
#include "tools/snapctl/process/job_root.h"
#include "tools/snapctl/process/namespace_init.h"

#define SLEEP_WAIT_MS 4000 /* for another operation, the store, and a busy job to stop */

struct helper {
    enum helper_kind kind;
    pid_t pid, sender;
    uint64_t call_id, asked_ns;
    int signal;
    const char *tag;
    dump_function *dump;
};

static int read_helper(int argc, char **argv, struct helper *ret_helper) {
    uint64_t numbers[HELPER_WORD_COUNT] = {0};
    if (argc <= HELPER_WORD_TAG || argc > HELPER_WORD_COUNT)
        return fail(OUTCOME_USAGE, "this snapctl does not match the process's libgpusnap");
    for (int word = HELPER_WORD_NAME + 1; word < argc; word++)
        if (word != HELPER_WORD_TAG)
            TRY(parse_size(argv[word], &numbers[word]));
    *ret_helper = (struct helper){
        .kind = (enum helper_kind)numbers[HELPER_WORD_KIND],
        .pid = (pid_t)numbers[HELPER_WORD_PID],
        .sender = (pid_t)numbers[HELPER_WORD_SENDER],
        .call_id = numbers[HELPER_WORD_CALL_ID],
        .asked_ns = numbers[HELPER_WORD_ASKED_NS],
        .signal = (int)numbers[HELPER_WORD_SIGNAL],
        .tag = argv[HELPER_WORD_TAG],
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
    AUTO_FREE char *text = TEXT_OF_ARGUMENTS(format);
    AUTO_FREE char *line = text_one_line(text);
    AUTO_FREE char *printable = text_printable(line);
    if (setting_get("GPUSNAP_LOG"))
        (void)parse_log_level(setting_get("GPUSNAP_LOG"), &wanted);
    if (level <= wanted)
        (void)dprintf(STDERR_FILENO, "gpusnap: %s\n", printable);
}

static int dump(const struct helper *helper, pid_t root, struct dumped *dumped) {
    struct dump_options options = {
        .root = root,
        .leave_running = helper->kind == HELPER_DUMP,
        .by_signal = helper->signal != 0,
        .timeout_ms = HELPER_TIMEOUT_MS,
    };
    /* With a signal, the tag is only the process's setting. */
    struct init_settings settings = init_settings_of(root);
    bool keeps_tag = !*settings.tag || (*helper->tag && !helper->signal);
    COPY_TEXT(options.request.tag, keeps_tag ? helper->tag : settings.tag);
    COPY_TEXT(options.request.store, settings.store);
    if (*settings.criu)
        (void)setenv("GPUSNAP_CRIU", settings.criu, 1);
    return helper->dump(&options, dumped);
}

static int add_process(struct job *job, pid_t pid) {
    struct process process;
    TRY(process_read(pid, &process));
    TRY(job_add(job, &process));
    return job->count ? 0 : fail(OUTCOME_MISSING, "process %d has ended", pid);
}

static int add_job_of(struct job *job, pid_t pid) {
    TRY(add_process(job, pid));
    return job_add_ranks(job);
}

static const struct member *member_of(const struct job *job, pid_t pid) {
    const struct member *member = job->members;
    while (member < job_end(job) - 1 && member->process.pid != pid)
        member++;
    return member;
}

static int tell(pid_t pid, uint64_t call_id, int result, const char *text) {
    AUTO_JOB struct job job = job_new(HELPER_TIMEOUT_MS);
    job.request.result.call_id = call_id;
    job.request.result.outcome = (uint32_t)-result;
    (void)snprintf(job.request.result.text, sizeof job.request.result.text, "%s", text);
    TRY(add_process(&job, pid));
    return job_step(&job, NULL, STEP_NOTIFY, HELPER_TIMEOUT_MS);
}

static int dump_ranks(const struct helper *helper, const struct job *ranks, struct dumped *dumped) {
    pid_t root;
    TRY(job_root_of_ranks(ranks, &root));
    sleep_ns(HELPER_SETTLE_MS * NS_PER_MS);
    return dump(helper, root, dumped);
}

/* One dump answers the calls of all ranks. The helpers of the others then find theirs ended. */
static int answer_dump_call(const struct helper *helper) {
    AUTO_CLOSE int lock = job_root_lock_calls(job_root_find(helper->pid));
    AUTO_JOB struct job ranks = job_new(HELPER_TIMEOUT_MS);
    struct dumped dumped = {0};
    int result = add_job_of(&ranks, helper->pid);
    job_abandon(&ranks);
    if (result == 0 && member_of(&ranks, helper->pid)->reply.ranks.count &&
        member_of(&ranks, helper->pid)->reply.ranks.dump_call_id != helper->call_id)
        return 0;
    if (ranks.count < 2)
        close_pointed(&lock);
    if (result == 0)
        result = ranks.count < 2 ? dump(helper, helper->pid, &dumped)
                                 : dump_ranks(helper, &ranks, &dumped);
    if (result == 0 && helper->kind == HELPER_DUMP_EXIT)
        return 0;
    AUTO_FREE char *text = must(strdup(result < 0 ? failure_text() : dumped.info.id));
    for (const struct member *rank = ranks.members; rank < job_end(&ranks); rank++)
        if (rank->process.pid != helper->pid)
            (void)tell(rank->process.pid, HELPER_ANY_DUMP_CALL, result, text);
    return tell(helper->pid, helper->call_id, result, text);
}

static int try_operation(const struct helper *helper, struct job *job) {
    enum helper_kind kind = helper->kind;
    struct save_options *saving = &job->request.saving;
    TRY(helper->signal || kind == HELPER_RESUME ? job_add_tree(job, helper->pid)
                                                : add_process(job, helper->pid));
    TRY(job_add_ranks(job));
    saving->asked_ns = helper->asked_ns;
    switch (kind) {
    case HELPER_SNAPSHOT:
    case HELPER_SUSPEND:
        saving->wakes_on_use =
            kind == HELPER_SUSPEND && !helper->signal; /* see gpusnap_suspend() */
        TRY(operation_run(job, kind == HELPER_SUSPEND ? OPERATION_SUSPEND : OPERATION_SNAPSHOT));
        (void)job_step(job, NULL, STEP_RELEASE, job->timeout_ms); /* see task_note_answer() */
        return 0;
    case HELPER_RESUME:
    case HELPER_WAKE:
        saving->cause = kind == HELPER_WAKE ? CAUSE_USE : CAUSE_REQUEST;
        return operation_run(job, OPERATION_RESUME);
    default:
        saving->cause = kind == HELPER_SLEEP ? CAUSE_IDLENESS : CAUSE_EVICTION;
        saving->insists = kind == HELPER_EVICT_EVEN_IF_BUSY;
        saving->wakes_on_use = true;
        job->deadline_ns = monotonic_ns() + SLEEP_WAIT_MS * NS_PER_MS;
        return operation_run(job, OPERATION_SUSPEND);
    }
}

/* If a process ends meanwhile, it starts over with the rest. */
static int run_operation(const struct helper *helper, struct job *job) {
    if (helper->kind == HELPER_SNAPSHOT || helper->kind == HELPER_SUSPEND)
        sleep_ns(HELPER_SETTLE_MS * NS_PER_MS);
    for (size_t count = SIZE_MAX;;) {
        int result = try_operation(helper, job);
        if (result != -OUTCOME_MISSING || job->count < 2 || job->count >= count)
            return result;
        count = job->count;
        job_free(job);
        *job = job_new(HELPER_TIMEOUT_MS);
    }
}

/* For a sleep, it is no failure that a rank is busy. */
static int run_for_call(const struct helper *helper, char ret_id[SNAPSHOT_ID_SIZE]) {
    AUTO_JOB struct job job = job_new(HELPER_TIMEOUT_MS);
    int result = run_operation(helper, &job);
    for (const struct member *member = job.members; member < job_end(&job); member++)
        if (member->reply.report.is_busy)
            return 0;
    TRY(result);
    memcpy(ret_id, member_of(&job, helper->pid)->reply.report.info.id, SNAPSHOT_ID_SIZE);
    return 0;
}

static int answer_call(const struct helper *helper) {
    char id[SNAPSHOT_ID_SIZE] = "";
    if (helper_dumps(helper->kind))
        return answer_dump_call(helper);
    int result = run_for_call(helper, id);
    return tell(helper->pid, helper->call_id, result, result < 0 ? failure_text() : id);
}

static bool has_gpu_state(pid_t root) {
    AUTO_JOB struct job job = job_new(HELPER_TIMEOUT_MS);
    return job_add_tree(&job, root) != -OUTCOME_MISSING;
}

/* A job that ends one of its own processes is not being preempted. */
static bool is_from_own_job(const struct helper *helper, pid_t root) {
    bool ends = helper->signal == SIGTERM || helper->signal == SIGINT || helper->signal == SIGHUP ||
                helper->signal == SIGQUIT;
    return ends && helper->sender && helper->sender != helper->pid &&
           job_root_find(helper->sender) == root;
}

static void dump_once(const struct helper *helper, pid_t root) {
    uint64_t start_ns = monotonic_ns();
    bool exits = helper->kind == HELPER_DUMP_EXIT;
    AUTO_CLOSE int lock = -1;
    if (!job_root_lock(root, exits, &lock))
        return;
    sleep_ns(HELPER_SETTLE_MS * NS_PER_MS); /* or the others' helpers are taken for part of it */
    if (!has_gpu_state(root)) {
        close_pointed(&lock);
        say(LEVEL_WARN, "signalled, but this job has no GPU state yet");
        return;
    }
    struct dumped dumped = {0};
    const struct snapshot_info *info = &dumped.info;
    int result = dump(helper, root, &dumped);
    close_pointed(&lock); /* first, as whoever reads the line may signal again */
    if (result < 0)
        say(LEVEL_ERROR, "the signalled dump failed: %s", failure_text());
    else
        say(LEVEL_WARN, "dump %s: %s on the device, %s changed, %s stored in %.2f s%s", info->id,
            size_text(info->device_bytes).text, size_text(info->changed_bytes).text,
            size_text(info->stored_bytes).text, (double)(monotonic_ns() - start_ns) / NS_PER_S,
            exits ? "; ended" : "");
}

static void save_tree(const struct helper *helper) {
    bool suspends = helper->kind == HELPER_SUSPEND;
    AUTO_JOB struct job job = job_new(HELPER_TIMEOUT_MS);
    int result = run_operation(helper, &job);
    if (result == -OUTCOME_MISSING && !job.count)
        say(LEVEL_WARN, "signalled, but this job has no GPU state yet");
    else if (result < 0)
        say(LEVEL_ERROR, "the signalled %s failed: %s", suspends ? "suspend" : "snapshot",
            failure_text());
    for (const struct member *member = job.members; result == 0 && member < job_end(&job); member++)
        if (member->fd >= 0) /* or an earlier request has saved it */
            say(LEVEL_WARN, "%s",
                saving_text(&member->reply.report.info, monotonic_ns() - job.start_ns, suspends)
                    .text);
}

static void answer_signal(const struct helper *helper) {
    /* Once the process has gone, nothing can be found in this folder, whoever gets its pid. */
    AUTO_CLOSE int process =
        open(process_path(helper->pid, ".").text, O_PATH | O_DIRECTORY | O_CLOEXEC);

    pid_t root = job_root_find(helper->pid);
    if (root && !is_from_own_job(helper, root))
        dump_once(helper, root);
    if (helper->kind == HELPER_DUMP_EXIT && faccessat(process, "status", F_OK, 0) == 0)
        (void)sigqueue(helper->pid, helper->signal, (union sigval){HELPER_HANDED_BACK});
}

int helper_main(int argc, char **argv, dump_function *dumper) {
    struct helper helper;
    int result = read_helper(argc, argv, &helper);
    if (result < 0) {
        say(LEVEL_ERROR, "%s", failure_text());
        return -result;
    }
    helper.dump = dumper;
    reset_signals(helper.signal);
    if (helper.signal || helper_dumps(helper.kind)) /* the go-between of another call may stay */
        await_adoption();
    progress_hide();
    if (!helper.signal)
        return -answer_call(&helper);
    if (helper.kind == HELPER_SNAPSHOT || helper.kind == HELPER_SUSPEND)
        save_tree(&helper);
    else
        answer_signal(&helper);
    return 0;
}

static bool is_any_helper_running(void) {
    CLEANUP(process_list_free) struct process_list all = {0};
    (void)process_list_read(&all);
    for (size_t i = 0; i < all.count; i++) {
        AUTO_FREE char *line = process_find_line(all.items[i].pid, "cmdline", HELPER_NAME);
        if (line)
            return true;
    }
    return false;
}

void helper_outlast_and_exit(int code) {
    uint64_t deadline_ns = monotonic_ns() + HELPER_TIMEOUT_MS * NS_PER_MS;
    while (getpid() == 1 && is_any_helper_running() && monotonic_ns() < deadline_ns)
        sleep_ns(HELPER_SETTLE_MS * NS_PER_MS);
    exit(code);
}
