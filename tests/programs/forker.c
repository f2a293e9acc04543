/* The workload, with a child that is forked after CUDA has started and never uses it. */
#include <sys/wait.h>
#include <unistd.h>

#include "harness/workload.h"

static int leash[2];
static pid_t child;

static void start_child(void) {
    int started[2];
    char byte;
    EXPECT(pipe(leash) == 0 && pipe(started) == 0);
    child = fork();
    EXPECT(child >= 0);
    if (child == 0)
        close(leash[1]); /* first, so that its descriptors are settled once it has started */
    close(started[1]);
    if (child == 0)
        _exit((int)read(leash[0], &byte, 1));
    EXPECT(read(started[0], &byte, 1) == 0);
    close(started[0]);
    report(child, "pid");
}

static void end_child(void) {
    int ending;
    close(leash[1]);
    EXPECT(waitpid(child, &ending, 0) == child && ending == 0);
}

int main(void) {
    workload_open();
    return serve(COMMANDS({"start_child", start_child}, {"end_child", end_child}),
                 workload_commands);
}
