/* Makes a model's dump from its command, in a child of serve. Each replies with a struct
 * child_outcome. */
#pragma once

#include "common/pool/member_table.h"
#include "tools/snapctl/serve/model_options.h"
#include "tools/snapctl/serve/site.h"

struct dump_order {
    const struct site *site;
    const struct model_options *options;
    struct slot *slot; /* for making it */
};

/* Gives OUTCOME_MISSING, with the reason, if `run --restore` would start the command cold. */
void dump_maker_check(void *order);

/* Clears the GPUs, starts the command, and dumps it when it is ready. SIGTERM ends them both. */
void dump_maker_make(void *order);

/* Call it before the limit on descriptors is raised, since the command is to have the old one. */
void dump_maker_note_limits(void);
