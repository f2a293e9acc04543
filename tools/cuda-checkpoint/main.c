/* A stand-in for NVIDIA's cuda-checkpoint. Scripts match that one's output, so this keeps to it. */

#include "tools/cuda-checkpoint/backend.h"
#include "tools/cuda-checkpoint/launch_job.h"
#include "tools/snapctl/base/output.h"

static int print_state(CUprocessState state) {
    static const char *const names[] = {
        [CU_PROCESS_STATE_RUNNING] = "running",
        [CU_PROCESS_STATE_LOCKED] = "locked",
        [CU_PROCESS_STATE_CHECKPOINTED] = "checkpointed",
        [CU_PROCESS_STATE_FAILED] = "failed",
    };
    if (state >= COUNT_OF(names))
        return fail(OUTCOME_FAILED, "the driver gives the unknown state %d", (int)state);
    print_line("%s", names[state]);
    return 0;
}

static int print_restore_thread(pid_t pid) {
    pid_t tid;
    TRY(driver_restore_thread(pid, &tid));
    print_line("%d", tid);
    return 0;
}

static int require(CUprocessState state, enum task action) {
    static const CUprocessState needed[] = {
        [TASK_LOCK] = CU_PROCESS_STATE_RUNNING,
        [TASK_CHECKPOINT] = CU_PROCESS_STATE_LOCKED,
        [TASK_RESTORE] = CU_PROCESS_STATE_CHECKPOINTED,
        [TASK_UNLOCK] = CU_PROCESS_STATE_LOCKED,
    };
    if (state != needed[action])
        return fail(OUTCOME_REFUSED, "the operation cannot be performed in the present state");
    return 0;
}

static int toggle(const struct backend *backend, const struct options *options,
                  CUprocessState state) {
    if (state == CU_PROCESS_STATE_CHECKPOINTED) {
        TRY(backend->act(options, TASK_RESTORE));
        return backend->act(options, TASK_UNLOCK);
    }
    TRY(require(state, TASK_LOCK));
    TRY(backend->act(options, TASK_LOCK));
    int result = backend->act(options, TASK_CHECKPOINT);
    if (result < 0)
        KEEPING_FAILURE((void)backend->act(options, TASK_UNLOCK));
    return result;
}

static int perform(const struct options *options) {
    if (options->task == TASK_GET_RESTORE_TID)
        return print_restore_thread(options->pid);

    bool has_library;
    TRY(library_answers(options->pid, &has_library));
    const struct backend *backend = has_library ? &through_library : &through_driver;
    CUprocessState state;
    TRY(backend->get_state(options->pid, &state));
    if (options->task == TASK_GET_STATE)
        return print_state(state);
    if (options->task == TASK_TOGGLE)
        return toggle(backend, options, state);
    TRY(require(state, options->task));
    return backend->act(options, options->task);
}

static void complain(const struct options *options) {
    if (options->task == TASK_TOGGLE)
        (void)fputs("Error toggling CUDA in", stderr);
    else if (options->task == TASK_GET_STATE)
        (void)fputs("Error getting process state for", stderr);
    else if (options->task == TASK_GET_RESTORE_TID)
        (void)fputs("Could not find restore thread for", stderr);
    else
        (void)fprintf(stderr, "Could not %s on", action_names[options->task]);
    (void)fprintf(stderr, " process ID %d: \"%s\"\n", options->pid, failure_text());
}

int main(int argc, char **argv) {
    struct options options;
    if (options_parse(argc, argv, &options) < 0) {
        (void)fprintf(stderr, "cuda-checkpoint: %s\nTry 'cuda-checkpoint --help'.\n",
                      failure_text());
        return EXIT_FAILURE;
    }
    if (options.task == TASK_LAUNCH_JOB) {
        (void)launch_job(options.command);
        (void)fprintf(stderr, "cuda-checkpoint: %s\n", failure_text());
        return EXIT_FAILURE;
    }
    if (options.task == TASK_HELP) {
        options_print_help();
    } else if (perform(&options) < 0 || output_flush() < 0) {
        complain(&options);
        return EXIT_FAILURE;
    }
    return EXIT_SUCCESS;
}
