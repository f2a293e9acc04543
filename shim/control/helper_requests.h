/* What the program has snapctl do to it, and how it learns the end of them. The waiting
 * thread holds no descriptor, since it may be dumped as it waits, and wake in a copy. */
#pragma once

#include "common/protocol/helper_request.h"
#include "common/protocol/protocol.h"

/* Whether a copy may wake here: from DETACH until ATTACH, or until the lifeline breaks. A copy
 * stays detached until helper_note_restored(). */
void helper_note_detached(bool detached);

/* A copy has been released. Takes over the malloc'ed values: each is KEY=VALUE and a NUL. */
void helper_note_restored(char *values, size_t size);

/* STEP_NOTIFY. */
void helper_note_result(const struct request *request);

/* Refuses if no helper can be started for this process. */
int helper_check(void);

/* Waits for its end. `ret_id` is the snapshot's; it is empty if this process has become a copy. */
int helper_run(enum helper_kind kind, const char *tag, char ret_id[SNAPSHOT_ID_SIZE]);

/* The same for the idle thread, which one of the program's calls may be waiting for. A time of 0
 * means now. */
int helper_run_for_idle_thread(enum helper_kind kind, uint64_t asked_ns);

/* If the operation will answer a call that is waiting here, gives it that call's terms. */
void helper_apply_call(struct request *request);

/* For STEP_RANKS. */
uint64_t helper_dump_call_id(void);

/* Starts the dump that the trigger signal asks for, and returns whether it could. Safe in a signal
 * handler. */
bool helper_start_signalled_dump(pid_t sender);

/* The same for a snapshot or a suspend of this process, its descendants and their jobs. */
bool helper_start_signalled_saving(uint64_t asked_ns);

void helper_reset_in_child(void);
