/* Starts programs under the library. */
#pragma once

#include "tools/snapctl/base/preload.h"
#include "tools/snapctl/cli/parse_arguments.h"

/* Lets --criu take the place of GPUSNAP_CRIU. */
int launch_choose_criu(const struct arguments *arguments);

/* Becomes the program in `arguments`, with the settings given there. Returns only a failure. */
int launch(const struct arguments *arguments);
