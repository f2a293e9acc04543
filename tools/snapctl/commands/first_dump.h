/* `run --when-ready`: dumps a program that has started cold, so that later runs restore it. */
#pragma once

#include "tools/snapctl/cli/parse_arguments.h"

/* Starts a process that waits until the program is ready, dumps it, and leaves it running. That
 * process keeps the caller's descriptors until it has finished. */
void first_dump_start(const struct arguments *arguments, pid_t program);
