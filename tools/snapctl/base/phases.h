/* Times the phases of a command into an object of names and seconds. */
#pragma once

#include "tools/snapctl/base/output.h"

struct phases {
    json_t *seconds; /* may be NULL */
    uint64_t start_ns;
};

static inline struct phases phases_start(json_t *seconds) {
    return (struct phases){seconds, monotonic_ns()};
}

static inline void phases_end(struct phases *phases, const char *name) {
    uint64_t now_ns = monotonic_ns();
    json_put(phases->seconds, name, json_seconds(now_ns - phases->start_ns));
    phases->start_ns = now_ns;
}
