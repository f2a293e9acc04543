/* A task's first step. */
#pragma once

#include "shim/engine/operation_task.h"

/* Takes the task's turn, and does all that can be done while the program runs. */
int task_begin(struct task *task);

/* For a task that has ended: it answers all the signals and calls that came before it stopped the
 * program, so one that reaches every process of a job makes one operation. */
void task_note_answer(const struct task *task);

/* Tells the client which engine holds the suspended process, and what memory its resume needs. */
void report_suspension(struct report *report);
