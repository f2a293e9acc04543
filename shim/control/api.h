/* Errands: what the program has snapctl do to it, and how it learns the end of them. The waiting
 * thread holds no descriptor, since it may be dumped as it waits, and wake in a copy. */
#pragma once

#include "common/control/protocol.h"

/* Whether a copy may wake here: from DETACH until ATTACH, or until the lifeline breaks. A copy
 * stays detached until api_note_restored(). */
void api_note_detached(bool detached);

/* A copy has been released. Takes over the malloc'ed values: each is KEY=VALUE and a NUL. */
void api_note_restored(char *values, size_t size);

/* STEP_TELL. */
void api_note_told(const struct request *request);
