/* Opens what a copy gets in the slots that descriptors_dump.h describes. */
#pragma once

#include "tools/snapctl/criu/rpc.h"
#include "tools/snapctl/process/gpu_restore.h"

struct slots {
    struct snapshot *snapshot;
    bool foreground;
    char *output; /* set to the file that the copy's output goes to, if it does; free it */
    bool made_output;
};

/* Gives each to the session. */
int slots_fill(struct slots *slots, const json_t *section, struct loader *loader,
               struct session *session, int image_folder);
