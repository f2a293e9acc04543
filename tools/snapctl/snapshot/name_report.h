/* What commands say of a store's names. */
#pragma once

#include <jansson.h>

#include "common/store/names.h"

/* An array with an object for each name, as `snapctl tag --json` prints it. */
int name_report_read(struct store *store, json_t **ret_report);

/* For a command that only mentions names: warns of all that is wrong with them. */
json_t *name_report_or_warn(struct store *store);

/* Adds "names" and "former_names" to a snapshot's document. */
void name_report_add(const json_t *report, const char *id, json_t *document);

/* Its tag and its names, such as "v1 [prod, was canary]", for the caller to free. */
char *name_report_label(const json_t *report, const struct snapshot_info *info);
