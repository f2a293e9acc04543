/* Reaches a process through the library's control socket. */
#include "tools/cuda-checkpoint/backend.h"
#include "tools/snapctl/client/operation.h"

#define PATIENCE_MS 30000 /* for a process that says nothing */
#define POLL_MS 20

static int add_process(struct job *job, pid_t pid) {
    struct process process;
    TRY(process_read(pid, &process));
    return job_add(job, &process);
}

int library_answers(pid_t pid, bool *ret_answers) {
    AUTO_JOB struct job job = job_new(PATIENCE_MS);
    TRY(add_process(&job, pid));
    *ret_answers = job.count > 0;
    return 0;
}

static int join(struct job *job, pid_t pid) {
    TRY(add_process(job, pid));
    return job->count ? 0 : fail(OUTCOME_MISSING, "it no longer answers");
}

static bool translate_state(const char *word, CUprocessState *ret_state) {
    static const char *const words[] = {
        [CU_PROCESS_STATE_RUNNING] = "running",
        [CU_PROCESS_STATE_LOCKED] = "locked",
        [CU_PROCESS_STATE_CHECKPOINTED] = "suspended",
        [CU_PROCESS_STATE_FAILED] = "lost",
    };
    for (*ret_state = 0; *ret_state < COUNT_OF(words); ++*ret_state)
        if (strcmp(word, words[*ret_state]) == 0)
            return true;
    return false;
}

/* NVIDIA's tool has no word for a step that is under way, so this waits for the step to end. */
static int get_state(pid_t pid, CUprocessState *ret_state) {
    for (;; sleep_ns(POLL_MS * NS_PER_MS)) {
        AUTO_JOB struct job job = job_new(PATIENCE_MS);
        TRY(join(&job, pid));
        TRY(job_step(&job, NULL, STEP_STATUS, PATIENCE_MS));
        if (translate_state(job.members[0].reply.status.state, ret_state))
            return 0;
    }
}

static int refuse_moves(const struct options *options) {
    for (unsigned i = 0; i < options->pair_count; i++)
        if (memcmp(&options->pairs[i].oldUuid, &options->pairs[i].newUuid, sizeof(CUuuid)) != 0)
            return fail(OUTCOME_REFUSED, "a process under gpusnap moves to another GPU only by "
                                         "`snapctl dump` and `snapctl restore --device`");
    return 0;
}

static int act(const struct options *options, enum task action) {
    static const enum operation operations[] = {
        [TASK_LOCK] = OPERATION_LOCK,
        [TASK_CHECKPOINT] = OPERATION_SUSPEND,
        [TASK_RESTORE] = OPERATION_RESUME,
        [TASK_UNLOCK] = OPERATION_UNLOCK,
    };
    TRY(refuse_moves(options));
    uint64_t lock_ms = options->timeout_ms ? options->timeout_ms : UINT_MAX;
    AUTO_JOB struct job job = job_new(action == TASK_LOCK ? lock_ms : PATIENCE_MS);
    TRY(join(&job, options->pid));
    job.request.closes_driver = action == TASK_CHECKPOINT;
    job.request.locks = action == TASK_CHECKPOINT || action == TASK_RESTORE;
    return operation_run(&job, operations[action]);
}

const struct backend through_library = {get_state, act};
