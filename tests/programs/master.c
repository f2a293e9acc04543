/* Usage: master [INPUT OUTPUT PROGRAM]... Forks a worker for each three arguments, and uses no GPU
 * itself. A worker talks on the two descriptors, and leaves SIGUSR2 fatal. It becomes PROGRAM or,
 * if that is "-", runs the workload. */
#include <signal.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "harness/workload.h"

static int work(char **arguments) {
    EXPECT(signal(SIGUSR2, SIG_DFL) != SIG_ERR);
    EXPECT(dup2((int)strtol(arguments[0], NULL, 10), STDIN_FILENO) >= 0);
    EXPECT(dup2((int)strtol(arguments[1], NULL, 10), STDOUT_FILENO) >= 0);
    closefrom(STDERR_FILENO + 1);
    if (strcmp(arguments[2], "-") != 0)
        return execl(beside_program(".", arguments[2]), arguments[2], NULL);
    workload_open();
    return serve(workload_commands, NULL);
}

static pid_t workers[8];
static int started_count;

static void list_workers(void) {
    for (int i = 0; i < started_count; i++)
        report(workers[i], "%d", i);
}

int main(int argc, char **argv) {
    EXPECT(argc % 3 == 1 && argc / 3 <= (int)COUNT_OF(workers));
    for (char **arguments = argv + 1; *arguments; arguments += 3) {
        pid_t worker = fork();
        EXPECT(worker >= 0);
        if (worker == 0)
            return work(arguments);
        workers[started_count++] = worker;
    }
    closefrom(STDERR_FILENO + 1);
    int status = serve(COMMANDS({"workers", list_workers}), NULL);
    for (int ending; wait(&ending) > 0;)
        EXPECT(ending == 0);
    return status;
}
