/* What a dump needs of a host's CPU and driver: the metadata's "host". It has "cpu", and "gpus",
 * each with "uuid", "name", "bus", "capability" and "bytes". */
#pragma once

#include <jansson.h>

#include "common/store/reader.h"
#include "tools/snapctl/base/causes.h"

/* Records the CPU, and every GPU's identity. It starts the driver, which is slow, so run it beside
 * other work. Needs gpus_prepare(). */
int host_dump(json_t *metadata);
json_t *host_describe_cpu(void);

/* Names another driver release, and a CPU that lacks an instruction set or saves its registers in
 * another layout. It is quick, since it does not initialise the driver. */
void host_check(const struct snapshot_info *info, const json_t *metadata, struct causes *causes);
int host_check_driver(const struct snapshot_info *info);
int host_check_cpu(const json_t *description);
