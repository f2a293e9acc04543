/* Runs operations on scripted processes, to reach failures that a real one seldom shows. */
#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/unit/snapctl/scratch.h"
#include "tools/snapctl/client/operation.h"

#define ACTORS 2
#define PATIENCE_MS 60000

/* Shared with the process that plays the part. */
static struct actor {
    pid_t pid;
    enum step failing_step;
    enum outcome outcome;
    unsigned failures; /* how many times that step fails */
    uint32_t version;
    bool is_done;            /* it says so to BEGIN */
    _Atomic bool has_client; /* which is what keeps a process's turn */
    bool found_first_held;   /* a while after it was sent BEGIN */
    struct snapshot_info info;
    char steps[128]; /* a letter for each step that it was sent */
} * actors;

static struct job job;

static void serve(struct actor *actor, int fd) {
    for (struct request request; recv(fd, &request, sizeof request, 0) > 0;) {
        if (request.step == STEP_PING)
            continue;
        actor->steps[strlen(actor->steps)] = " ?BXSPTLR?????????C"[request.step];
        struct reply reply = {actor->version, REPLY_DONE, .text = "as scripted"};
        if (request.step == actor->failing_step && actor->failures) {
            actor->failures--;
            if (request.step == STEP_STOP) /* which fails by running out of time */
                sleep_ns(request.timeout_ms * NS_PER_MS);
            reply.outcome = actor->outcome;
        }
        if (request.step == STEP_STATUS)
            (void)snprintf(reply.status.store, sizeof reply.status.store, "%s", scratch_path);
        else
            reply.report = (struct report){.already = actor->is_done, .info = actor->info};
        if (request.step == STEP_BEGIN && actors[0].is_done) {
            sleep_ns(50 * NS_PER_MS);
            actor->found_first_held = actors[0].has_client;
        }
        (void)send(fd, &reply, sizeof reply, MSG_NOSIGNAL);
    }
}

/* Listens under the name of process `as`, or under its own if that is 0. */
static void act(struct actor *actor, pid_t as, int ready_fd) {
    struct stat pid_namespace;
    struct sockaddr_un address;
    int listener = socket(AF_UNIX, SOCK_SEQPACKET, 0);
    if (prctl(PR_SET_PDEATHSIG, SIGKILL) < 0 || stat("/proc/self/ns/pid", &pid_namespace) < 0)
        _exit(1);
    socklen_t length = control_address(pid_namespace.st_ino, as ? as : getpid(), &address);
    if (bind(listener, (struct sockaddr *)&address, length) < 0 || listen(listener, 4) < 0)
        _exit(1);
    close(ready_fd);
    for (int fd; (fd = accept(listener, NULL, NULL)) >= 0; close(fd)) {
        actor->has_client = true;
        serve(actor, fd);
        actor->has_client = false;
    }
    _exit(1);
}

static void start_actor(struct actor *actor, pid_t as) {
    int ready[2];
    cr_assert_eq(pipe(ready), 0);
    actor->version = CONTROL_VERSION;
    pid_t pid = fork();
    cr_assert_neq(pid, -1);
    if (pid == 0)
        act(actor, as, ready[1]);
    actor->pid = pid;
    close(ready[1]);
    cr_assert_eq(read(ready[0], &(char){0}, 1), 0);
    close(ready[0]);
}

static void set_up(void) {
    scratch_store_open();
    actors = mmap(NULL, (ACTORS + 1) * sizeof *actors, PROT_READ | PROT_WRITE,
                  MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    for (size_t i = 0; i < ACTORS; i++)
        start_actor(&actors[i], 0);
}

static void tear_down(void) {
    job_free(&job);
    for (size_t i = 0; i <= ACTORS && actors[i].pid; i++) {
        kill(actors[i].pid, SIGKILL);
        waitpid(actors[i].pid, NULL, 0);
    }
    scratch_remove();
}

TestSuite(operation, .init = set_up, .fini = tear_down);

static void script(enum step step, enum outcome outcome, unsigned failures) {
    actors[1].failing_step = step;
    actors[1].outcome = outcome;
    actors[1].failures = failures;
}

static int run(enum operation operation, uint64_t timeout_ms) {
    job = job_new(timeout_ms);
    TRY(job_add_tree(&job, getpid()));
    return operation_run(&job, operation);
}

Test(operation, a_stalled_stop_releases_everyone_and_tries_again) {
    script(STEP_STOP, OUTCOME_RETRY, 2);
    ASSERT_DONE(run(OPERATION_SNAPSHOT, PATIENCE_MS));
    cr_expect_str_eq(actors[0].steps, "BXRXRXSRP");
    cr_expect_str_eq(actors[1].steps, "BXRXRXSRP");
}

Test(operation, a_stop_that_never_ends_gives_the_processs_own_sentence) {
    script(STEP_STOP, OUTCOME_RETRY, UINT_MAX);
    cr_expect_eq(run(OPERATION_SUSPEND, 100), -OUTCOME_RETRY);
    cr_expect(strstr(failure_text(), "as scripted"), "%s", failure_text());
    cr_expect_null(strchr(actors[0].steps, 'S'));
}

Test(operation, a_failed_tear_down_resumes_them_all) {
    script(STEP_TEAR_DOWN, OUTCOME_REFUSED, 1);
    cr_expect_eq(run(OPERATION_SUSPEND, PATIENCE_MS), -OUTCOME_REFUSED);
    cr_expect_str_eq(actors[0].steps, "BCXSPTBLR");
    cr_expect_str_eq(actors[1].steps, "BCXSPTBLR"); /* it may have stayed suspended */
}

/* Or another operation could pass it, and it would find only the later ones changed. */
Test(operation, a_process_that_needs_no_steps_is_held_until_all_have_begun) {
    actors[0].is_done = actors[1].is_done = true;
    ASSERT_DONE(run(OPERATION_SUSPEND, PATIENCE_MS));
    cr_expect(actors[0].found_first_held && actors[1].found_first_held);
    cr_expect_str_eq(actors[0].steps, "B");
}

Test(operation, a_failed_load_undoes_the_others) {
    script(STEP_LOAD, OUTCOME_DAMAGED, 1);
    cr_expect_eq(run(OPERATION_RESUME, PATIENCE_MS), -OUTCOME_DAMAGED);
    cr_expect_str_eq(actors[0].steps, "BLT");
    cr_expect_str_eq(actors[1].steps, "BL");
}

Test(operation, a_failed_publish_unlists_the_others) {
    actors[0].info = scratch_publish(scratch_writer(), "", 0);
    AUTO_CLOSE int folder = open(scratch_path, O_RDONLY | O_CLOEXEC);
    const char *const parts[] = {".", "packs", "snapshots"};
    for (size_t i = 0; i < COUNT_OF(parts) && geteuid() == 0; i++) /* root saves a user's job */
        cr_assert_eq(fchownat(folder, parts[i], 1, (gid_t)-1, 0), 0);
    script(STEP_PUBLISH, OUTCOME_RETRY, 1);
    cr_expect_eq(run(OPERATION_SNAPSHOT, PATIENCE_MS), -OUTCOME_RETRY);
    cr_expect_eq(store_find(scratch_store, "latest", &actors[0].info), -OUTCOME_MISSING);
}

Test(operation, a_stopped_process_times_out) {
    cr_assert_eq(kill(actors[1].pid, SIGSTOP), 0);
    cr_assert_eq(waitpid(actors[1].pid, NULL, WUNTRACED), actors[1].pid);
    cr_expect_eq(run(OPERATION_SUSPEND, 0), -OUTCOME_RETRY);
    cr_expect(strstr(failure_text(), "SIGCONT"), "%s", failure_text());
}

Test(operation, another_version_is_refused) {
    actors[1].version++;
    cr_expect_eq(run(OPERATION_SUSPEND, PATIENCE_MS), -OUTCOME_REFUSED);
    cr_expect_null(strchr(actors[0].steps, 'X'));
}

Test(operation, a_socket_that_another_process_holds_is_told_nothing) {
    start_actor(&actors[ACTORS], getpid());
    cr_expect_eq(run(OPERATION_SUSPEND, PATIENCE_MS), -OUTCOME_FAILED);
    cr_expect(strstr(failure_text(), "is held by"), "%s", failure_text());
    cr_expect_str_empty(actors[ACTORS].steps);
}
