/* What a copy is started from. */
#pragma once

#include "tools/snapctl/serve/model_options.h"
#include "tools/snapctl/serve/site.h"

struct version {
    char id[SNAPSHOT_ID_SIZE]; /* of the dump; empty for none */
    unsigned edition;          /* of the settings that a running copy cannot take up */
    uint64_t created_ns;
    bool is_remote; /* the store lacked it */
};

static inline bool version_is(const struct version *first, const struct version *second) {
    return strcmp(first->id, second->id) == 0 && first->edition == second->edition;
}

/* Call it when the store may have changed. */
void version_forget_listing(void);

/* The dump that a name means on the site's remote. If the store has one, a failure is a warning. */
int version_find_remote(const struct site *site, const char *name, struct version *ret_version);

/* The dump that it means now: the store's, unless `remote`, which may have no id, is newer. */
int version_find(const struct site *site, const char *name, const struct version *remote,
                 struct version *ret_version);

/* Refuses a dump whose port cannot be told, or cannot be had. */
int version_check_port(const struct site *site, const struct version *version,
                       const struct model_options *options);

/* About how much host memory a copy takes; 0 if that cannot be told. */
uint64_t version_host_bytes(const struct site *site, const struct version *version);
