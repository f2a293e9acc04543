/* From 590 on, the driver joins the processes that name one job file, so that its checkpoint can
 * carry what they share. The file's format is private, so only NVIDIA's program can make one. */
#include "tools/cuda-checkpoint/launch_job.h"

#include <errno.h>
#include <unistd.h>

#include "common/settings/parse_values.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/gpu/driver.h"

#define FIRST_VERSION_WITH_JOBS 13010

/* Only what follows this program on PATH counts, so that two stand-ins cannot call each other. */
static char *find_next_program(void) {
    AUTO_FREE char *self = realpath("/proc/self/exe", NULL);
    AUTO_FREE char *folders = must(strdup(setting_get("PATH") ? setting_get("PATH") : ""));
    char *next = NULL;
    for (char *rest = folders, *folder; self && (folder = strtok_r(rest, ":", &rest));) {
        AUTO_FREE char *path = text_format("%s/cuda-checkpoint", folder);
        AUTO_FREE char *real = access(path, X_OK) == 0 ? realpath(path, NULL) : NULL;
        if (real && strcmp(real, self) == 0)
            free(TAKE(next));
        else if (real && !next)
            next = TAKE(path);
    }
    return next;
}

static int hand_over(char *program, char **command) {
    size_t count = 0;
    while (command[count])
        count++;
    AUTO_FREE char **words = must(calloc(count + 3, sizeof *words));
    words[0] = program;
    words[1] = (char[]){"--launch-job"};
    memcpy(words + 2, command, count * sizeof *words);
    execv(program, words);
    return fail_errno(errno, "cannot run '%s'", program);
}

int launch_job(char **command) {
    AUTO_FREE char *next = find_next_program();
    if (driver_open() < 0 || driver_version() < FIRST_VERSION_WITH_JOBS)
        (void)setenv("CUDA_CHECKPOINT_JOB_FILE", "/dev/null", 1); /* for scripts that copy it */
    else if (next)
        return hand_over(next, command);
    else
        (void)fputs("cuda-checkpoint: warning: NVIDIA's program is not on PATH after this one, so "
                    "there is no job file, and the driver's checkpoint cannot carry IPC\n",
                    stderr);
    execvp(*command, command);
    return fail_errno(errno, "cannot run '%s'", *command);
}
