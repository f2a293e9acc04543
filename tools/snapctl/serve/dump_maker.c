#include "tools/snapctl/serve/dump_maker.h"

#include <errno.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/pool/eviction.h"
#include "tools/snapctl/agent/client.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/spawn.h"
#include "tools/snapctl/serve/child.h"
#include "tools/snapctl/serve/room.h"

#define SELF "/proc/self/exe"
#define START_TIMEOUTS 60 /* a cold start may take so many times --timeout */
#define RENEWAL_NS (500 * NS_PER_MS)

static struct rlimit descriptors;
static volatile sig_atomic_t program; /* which leads a process group */
static atomic_bool keeps_queue;

void dump_maker_note_limits(void) {
    (void)getrlimit(RLIMIT_NOFILE, &descriptors);
}

/* `snapctl run`, these words, and the command. */
static const char **run_words(const struct dump_order *order, const char *const *words,
                              size_t count) {
    const char *const start[] = {"snapctl", "run", "--store", order->site->store};
    size_t first = agent_has_store(order->site->store) ? 2 : COUNT_OF(start);
    const char **all = texts_of(order->options->command, first + count + 1);
    memcpy(all, start, first * sizeof *all);
    memcpy(all + first, words, count * sizeof *all);
    all[first + count] = "--";
    return all;
}

/* serve sees to a copy's turns on the GPU, and to systemd. */
static void set_surroundings(const struct dump_order *order) {
    static const char *const own[] = {"GPUSNAP_POOL", "GPUSNAP_IDLE", "LISTEN_FDS", "LISTEN_PID",
                                      "NOTIFY_SOCKET"};
    (void)setrlimit(RLIMIT_NOFILE, &descriptors);
    for (size_t i = 0; i < COUNT_OF(own); i++)
        (void)unsetenv(own[i]);
    if (order->options->device)
        (void)setenv("CUDA_VISIBLE_DEVICES", order->options->device, 1);
}

void dump_maker_check(void *context) {
    const struct dump_order *order = context;
    AUTO_FREE char *name = text_format("--restore=%s", order->options->dump);
    AUTO_FREE const char **words = run_words(order, (const char *[]){name, "--dry-run"}, 2);
    set_surroundings(order);
    child_reply_outcome(spawn_snapctl(words));
}

static void end_program(void) {
    if (program > 0)
        (void)kill(-program, SIGKILL);
}

static void on_termination(int signal) {
    (void)signal;
    end_program();
    _exit(0);
}

/* A place in the queue lapses, and so does the others' patience with one that is arriving. */
static void *renew_claims(void *unused) {
    for (;; sleep_ns(RENEWAL_NS)) {
        if (keeps_queue)
            (void)eviction_has_turn();
        if (program)
            eviction_publish(MEMBER_ARRIVING, 0, 0);
    }
    return unused;
}

/* The driver is still loaded here, so the child does nothing but become the command. */
static int start_program(const char **words) {
    pid_t pid = fork();
    if (pid == 0) {
        sigset_t none;
        sigemptyset(&none);
        (void)setsid();
        (void)sigprocmask(SIG_SETMASK, &none, NULL);
        execv(SELF, (char **)words);
        _exit(OUTCOME_FAILED);
    }
    program = MAX(pid, 0);
    return pid < 0 ? fail_errno(errno, "cannot start its command") : 0;
}

static int start_and_dump(const struct dump_order *order, uint64_t timeout_ns) {
    const struct model_options *options = order->options;
    AUTO_FREE const char **words = run_words(order, (const char *[]){NULL}, 0);
    eviction_publish(MEMBER_ARRIVING, 0, 0);
    TRY(start_program(words));
    AUTO_FREE char *tag = text_format("--tag=%s", options->dump);
    int result = spawn_snapctl(
        (const char *[]){"snapctl", "dump", number_text((uint64_t)program).text, tag, "--store",
                         order->site->store, "--when-ready", options->ready_url, "--timeout",
                         short_text("%llums", timeout_ns / NS_PER_MS).text, NULL});
    end_program();
    pid_t ended = program;
    program = 0;
    while (waitpid(-ended, NULL, 0) > 0)
        continue;
    eviction_publish(MEMBER_AWAY, 0, 0);
    return result;
}

static int clear(const struct dump_order *order, uint64_t timeout_ns) {
    int result = room_clear(&(struct room_request){.deadline_ns = monotonic_ns() + timeout_ns},
                            order->options->device);
    KEEPING_FAILURE(gpus_unprepare());
    return result;
}

/* The others may come back while it starts, since that can take minutes. If some have, and it has
 * failed, it gets a second try with the GPUs to itself. */
static int make(const struct dump_order *order) {
    uint64_t timeout_ns = MIN(order->options->timeout_ns, 1000 * NS_PER_S) * START_TIMEOUTS;
    TRY(thread_start_detached("claims", renew_claims, NULL));
    TRY(clear(order, timeout_ns));
    eviction_leave_queue();
    set_surroundings(order);
    int result = start_and_dump(order, timeout_ns);
    if (result != -OUTCOME_MISSING || eviction_is_alone())
        return result;
    eviction_publish(MEMBER_PRESENT, 0, 0); /* which lets it ask again at once */
    eviction_publish(MEMBER_AWAY, 0, 0);
    print_warning("trying again, with the GPUs to itself: %s", failure_text());
    TRY(clear(order, timeout_ns));
    keeps_queue = true;
    return start_and_dump(order, timeout_ns);
}

void dump_maker_make(void *context) {
    const struct dump_order *order = context;
    sigset_t termination;
    sigemptyset(&termination);
    sigaddset(&termination, SIGTERM);
    (void)setsid(); /* so that it outlives a kill of serve's group, and can end the command */
    (void)signal(SIGTERM, on_termination);
    (void)prctl(PR_SET_PDEATHSIG, SIGTERM);
    (void)prctl(PR_SET_CHILD_SUBREAPER, 1); /* to wait until all its memory is free */
    (void)sigprocmask(SIG_UNBLOCK, &termination, NULL);
    member_table_act_for(order->slot);
    child_reply_outcome(make(order));
}
