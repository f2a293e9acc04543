/* Starts snapctl as a helper, out of the program's sight. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

#include "common/protocol/helper_request.h"

struct helper {
    enum helper_kind kind;
    uint64_t call_id;
    int signal;
    pid_t sender;
    const char *tag;
    uint64_t asked_ns;
    bool stays; /* the go-between does, and spawn_snapctl() returns only when snapctl has ended */
};

/* Finds snapctl, and copies the environment for it. The first call decides for good. */
int spawn_prepare(void);

/* Returns 0 or an errno. Sets the pid as soon as snapctl runs. Safe in a signal handler. */
int spawn_snapctl(const struct helper *helper, _Atomic pid_t *ret_pid);

/* Needs no descriptor. */
bool spawn_has_ended(pid_t pid);

bool spawn_has_library(pid_t pid);

/* Whether this process is pid 1 or a subreaper. Safe in a signal handler. */
bool spawn_adopts_orphans(void);

/* So is this. */
bool spawn_has_children(void);
