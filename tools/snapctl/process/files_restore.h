/* Judges this host's files against the dossier's "files", and puts back those that travel. Nothing
 * that exists is lost: it is set aside, or else the copy gets a private file in its place. */
#pragma once

#include <jansson.h>

#include "common/store/reader.h"
#include "tools/snapctl/criu/rpc.h"

/* Refuses if a file that does not travel is missing or differs. It reads only those whose identity
 * has changed, and notes in each entry what it found. */
int files_check(json_t *section);

/* After that: makes the travelling files that are missing, and gives the session those that the
 * copy holds. Safe beside running copies. */
int files_place(struct snapshot *snapshot, const json_t *section, struct session *session);
