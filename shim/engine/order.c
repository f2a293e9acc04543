/* The order of a task's steps, as common/protocol/protocol.h gives it. */
#include "shim/engine/task.h"

static bool dump_expects(const struct task *task, enum step step) {
    bool revived = task->reached == STEP_REPLAY || task->reached == STEP_MEMORY;
    switch (step) {
    case STEP_DETACH:
        return task->reached == STEP_TEAR_DOWN;
    case STEP_ATTACH:
    case STEP_ADOPT:
        return task->reached == STEP_DETACH;
    case STEP_REPLAY:
        return task->reached == STEP_ADOPT;
    case STEP_MEMORY:
        return revived;
    case STEP_LOAD:
        return revived || task->reached == STEP_ATTACH;
    default:
        return false;
    }
}

bool task_expects(const struct task *task, enum step step) {
    enum operation operation = task->request.operation;
    bool suspends = operation == OPERATION_SUSPEND || task_is_dump(task);
    bool resumes = operation == OPERATION_RESUME;
    bool fresh = task->reached == STEP_BEGIN && !task->report.already;
    if (task_is_dump(task) && dump_expects(task, step))
        return true;
    switch (step) {
    case STEP_BEGIN:
        return !task->begun && operation >= OPERATION_SNAPSHOT && operation < OPERATION_END;
    case STEP_STOP:
        return fresh && !resumes && !task->stopped;
    case STEP_PRECOPY:
        return fresh && suspends && !task->stopped;
    case STEP_SAVE:
        return fresh && (suspends || operation == OPERATION_SNAPSHOT) && task->stopped;
    case STEP_PUBLISH:
        return task->reached == STEP_SAVE && (task->stopped || operation == OPERATION_SNAPSHOT);
    case STEP_LOAD:
        return fresh && (task->stopped ? operation == OPERATION_ROLL_BACK : resumes);
    case STEP_TEAR_DOWN:
        return task->stopped && (resumes || suspends) &&
               task->reached == (resumes ? STEP_LOAD : STEP_PUBLISH);
    default:
        return step == STEP_RELEASE;
    }
}

bool task_is_over(const struct task *task) {
    enum operation operation = task->request.operation;
    if (operation == OPERATION_DUMP)
        return !process.suspended && (task->reached == STEP_RELEASE || task->reached == STEP_LOAD);
    if ((operation == OPERATION_SNAPSHOT && task->reached == STEP_PUBLISH) ||
        (operation == OPERATION_LOCK && process.locked))
        return true;
    return task->report.already || task->reached == STEP_RELEASE ||
           task->reached == STEP_TEAR_DOWN || (task->reached == STEP_LOAD && !task->stopped);
}
