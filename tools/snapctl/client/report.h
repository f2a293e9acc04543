/* Prints what a job's members answered. */
#pragma once

#include <jansson.h>

#include "tools/snapctl/client/job.h"

/* Prints the result of the operation that the job has just completed. */
void report_operation(const struct job *job);

/* A member's answer to STEP_STATUS. */
json_t *report_status_json(const struct member *member);

/* Takes over an array of each member's document, and makes the job's: the first one's, with the
 * byte counts summed, and with the array as `processes` if there are several. */
json_t *report_combine(json_t *documents);
