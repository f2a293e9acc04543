/* What the control thread tells the program's waiting calls of gpusnap_dump(). */
#pragma once

#include "common/control/protocol.h"

/* Whether the process is between DETACH and its ATTACH or ADOPT, so that a copy may wake here. */
void api_note_detached(bool detached);

/* A copy has been released. Takes over the malloc'ed values: each is KEY=VALUE and a NUL. */
void api_note_restored(char *values, size_t size);

/* STEP_TELL. */
void api_note_told(const struct request *request);
