/* Calls gpusnap.h when told. It starts the workload only when told, too. */
#include <errno.h>
#include <signal.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "harness/actor.h"
#include "harness/workload.h"
#include "shim/gpusnap.h"

static struct actor actor;
static CUstream stream;
static volatile sig_atomic_t child_signals;

static void report_status(int status) {
    report((uint64_t)status, "status");
    if (status != GPUSNAP_DONE)
        report_text(gpusnap_error(), "error");
}

static const char *next_tag(void) {
    const char *word = next_word();
    return strcmp(word, "-") == 0 ? NULL : word;
}

static void snapshot(void) {
    char id[GPUSNAP_ID_SIZE] = "";
    const char *tag = next_tag();
    errno = EDOM;
    int status = gpusnap_snapshot(tag, id);
    EXPECT(errno == EDOM);
    report_status(status);
    report_text(id, "id");
}

static void suspend(void) {
    report_status(gpusnap_suspend());
}

static void resume(void) {
    report_status(gpusnap_resume());
}

static void discard(void) {
    void *pointer = (void *)next_number();
    report_status(gpusnap_discard(pointer, next_number()));
}

static void dump(void) {
    struct gpusnap_dumped dumped = {0};
    const char *tag = next_tag();
    report_status(gpusnap_dump(tag, (unsigned)next_number(), &dumped));
    report((uint64_t)dumped.restored, "restored");
    report_text(dumped.id, "id");
}

static void value(void) {
    const char *found = gpusnap_value(next_word());
    if (found)
        report_text(found, "value");
}

/* On a thread that has no context. */
static void discard_aside(void) {
    actor_run(&actor, discard);
}

static void dump_aside(void) {
    actor_run(&actor, dump);
}

static void pool_block(void) {
    CUdeviceptr block;
    size_t size = next_number();
    CHECK(cuMemAllocAsync(&block, size, NULL));
    CHECK(cuMemsetD8(block, 1, size));
    report(block, "address");
}

static void pinned_block(void) {
    void *block;
    CHECK(cuMemAllocHost(&block, KIB));
    report((uintptr_t)block, "address");
}

static void word(void) {
    report(read_word(next_number()), "word");
}

static void dawdle(void *argument) {
    (void)argument;
    sleep_ns(200 * NS_PER_MS);
}

/* Queues a write that has yet to happen when the discard is called. */
static void discard_behind_work(void) {
    CUdeviceptr address = next_number();
    stream = new_stream();
    CHECK(cuLaunchHostFunc(stream, dawdle, NULL));
    CHECK(cuMemsetD32Async(address, 7, 1, stream));
    report_status(gpusnap_discard((void *)address, sizeof(uint32_t)));
    CHECK(cuStreamSynchronize(stream));
    report(read_word(address), "word");
}

static void discard_in_capture(void) {
    CUgraph graph;
    stream = new_stream();
    CHECK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    discard();
    CHECK(cuStreamEndCapture(stream, &graph));
    CHECK(cuGraphDestroy(graph));
}

static void subreap(void) {
    EXPECT(prctl(PR_SET_CHILD_SUBREAPER, 1L) == 0);
}

static void count_child_signal(int number) {
    (void)number;
    child_signals++;
}

static void children(void) {
    int subreaper = 0;
    EXPECT(prctl(PR_GET_CHILD_SUBREAPER, &subreaper) == 0);
    report((uint64_t)subreaper, "subreaper");
    report((uint64_t)child_signals, "signals");
    report(waitpid(-1, NULL, WNOHANG | __WALL) >= 0, "children");
}

int main(void) {
    EXPECT(signal(SIGCHLD, count_child_signal) != SIG_ERR);
    actor_start(&actor);
    return serve(COMMANDS({"open", workload_open}, {"snapshot", snapshot}, {"suspend", suspend},
                          {"resume", resume}, {"discard", discard}, {"dump", dump},
                          {"value", value}, {"discard_aside", discard_aside},
                          {"dump_aside", dump_aside}, {"pool_block", pool_block},
                          {"pinned_block", pinned_block}, {"word", word},
                          {"discard_behind_work", discard_behind_work},
                          {"discard_in_capture", discard_in_capture}, {"subreap", subreap},
                          {"children", children}),
                 workload_commands);
}
