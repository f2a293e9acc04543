/* What a `process` snapshot needs of a host, beside its files. */
#pragma once

#include <jansson.h>

#include "common/store/reader.h"

/* The dossier's "host": its CPU's features, and every GPU's identity. It starts the driver, which
 * is slow, so run it beside other work. Needs gpus_prepare(). */
int host_describe(json_t **ret_section);

/* Refuses another driver release, or a CPU that lacks a feature. It is quick, since it does not
 * initialise the driver: gpus_place() judges the GPU. */
int host_check(const struct snapshot_info *info, const json_t *metadata);

/* The first of those alone. */
int host_check_driver(const struct snapshot_info *info);
