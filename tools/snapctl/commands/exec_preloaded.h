/* Starts programs under the library. */
#pragma once

#include <jansson.h>

#include "tools/snapctl/base/preload.h"
#include "tools/snapctl/cli/parse_arguments.h"

/* Lets --criu take the place of GPUSNAP_CRIU. */
int launch_choose_criu(const struct arguments *arguments);

/* The option's value, or else its variable's; NULL if neither is set. */
const char *launch_setting(const struct arguments *arguments, enum option_id option);

/* The program's trigger signal, or 0 for none. */
int launch_signal(const struct arguments *arguments);

/* Whether the program is to dump on a signal. */
bool launch_is_job(const struct arguments *arguments);

/* The start record of the program, as start_record_new() gives it. */
json_t *launch_describe(const struct arguments *arguments);

/* Warns of failure_text(), as the reason why the job's signal will bring no dump. */
void launch_warn_of_no_dump(void);

/* Becomes the program in `arguments`, with the settings given there. Returns only a failure. */
int launch(const struct arguments *arguments);
