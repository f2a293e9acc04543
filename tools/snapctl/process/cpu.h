/* Libraries choose their code by the CPU once, at start-up, and a copy goes on with that choice. */
#pragma once

#include <jansson.h>

/* Its model, its instruction sets, and the layout in which it saves its registers. */
json_t *cpu_describe(void);

/* Refuses if this CPU lacks one of those instruction sets, or has another layout. */
int cpu_check(json_t *description);
