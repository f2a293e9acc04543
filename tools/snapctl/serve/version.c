#include "tools/snapctl/serve/version.h"

#include "common/store/names.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/criu/image_store.h"
#include "tools/snapctl/serve/served_port.h"
#include "tools/snapctl/snapshot/metadata.h"
#include "tools/snapctl/snapshot/open.h"

/* One listing of the store's dumps serves all the models. */
static struct {
    struct snapshot_info *infos;
    size_t count;
    bool is_read;
} listing;

void version_forget_listing(void) {
    free(TAKE(listing.infos));
    listing.count = 0;
    listing.is_read = false;
}

static int read_listing(struct store *store) {
    size_t count;
    TRY(store_list(store, NULL, NULL, &listing.infos, &count));
    for (size_t i = 0; i < count; i++)
        if (listing.infos[i].kind == SNAPSHOT_PROCESS)
            listing.infos[listing.count++] = listing.infos[i];
    listing.is_read = true;
    return 0;
}

/* The newest dump that the text stands for, or NULL. */
static const struct snapshot_info *find_listed(const struct site *site, const char *text) {
    CLEANUP(store_close_pointed) struct store *store = NULL;
    struct name name;
    if (store_open(site->store, STORE_READ, &store) < 0 || name_read(store, text, &name) < 0 ||
        (!listing.is_read && read_listing(store) < 0))
        return NULL;
    for (size_t i = listing.count; i--;) {
        const struct snapshot_info *info = &listing.infos[i];
        if (strcmp(text, "latest") == 0 || name_covers(&name, info) || strcmp(text, info->id) == 0)
            return info;
    }
    return NULL;
}

static struct version version_of(const struct snapshot_info *info) {
    struct version version = {.created_ns = info->created_ns};
    COPY_TEXT(version.id, info->id);
    return version;
}

static int find_stored(const struct site *site, const char *name, struct version *ret_version) {
    struct snapshot_info info;
    const struct snapshot_info *listed = find_listed(site, name);
    if (listed)
        info = *listed;
    else
        TRY(stored_find(site->store, name, &info));
    if (info.kind != SNAPSHOT_PROCESS)
        return fail(OUTCOME_USAGE,
                    "snapshot %s holds GPU state, and no process to start; serve takes what "
                    "`snapctl dump` has saved",
                    info.id);
    *ret_version = version_of(&info);
    return 0;
}

/* An outage of the remote must not keep a dump that has been pulled from being served. */
int version_find_remote(const struct site *site, const char *name, struct version *ret_version) {
    struct snapshot_info info;
    struct version stored = {0};
    *ret_version = stored;
    int result = stream_find(site->stream, name, &info);
    AUTO_FREE char *cause = must(strdup(failure_text()));
    stream_hang_up(site->stream);
    if (result < 0 && find_stored(site, name, &stored) < 0)
        return fail(-result, "%s", cause);
    if (result < 0) {
        print_warning("going on without the remote: %s", cause);
        return 0;
    }
    *ret_version = version_of(&info);
    ret_version->is_remote = true;
    return 0;
}

int version_find(const struct site *site, const char *name, const struct version *remote,
                 struct version *ret_version) {
    struct version stored = {0};
    int result = find_stored(site, name, &stored);
    /* Once it has been pulled, the store alone decides, so that a name can be moved back. */
    bool is_remote = *remote->id && stored.created_ns < remote->created_ns &&
                     (result < 0 || find_stored(site, remote->id, &(struct version){0}) < 0);
    if (!is_remote)
        TRY(result);
    *ret_version = is_remote ? *remote : stored;
    return 0;
}

/* NULL if it cannot be read, which its restore will explain. */
static json_t *read_metadata(const struct site *site, const struct version *version) {
    CLEANUP(store_close_pointed) struct store *store = NULL;
    CLEANUP(snapshot_close_pointed) struct snapshot *snapshot = NULL;
    json_t *metadata = NULL;
    if (*version->id && store_open(site->store, STORE_READ, &store) == 0 &&
        snapshot_open(store, version->id, &snapshot) == 0)
        (void)metadata_load(snapshot, &metadata);
    return metadata;
}

int version_check_port(const struct site *site, const struct version *version,
                       const struct model_options *options) {
    AUTO_JSON json_t *metadata = read_metadata(site, version);
    return metadata ? served_port_choose(metadata, options, &(struct served_port){0}) : 0;
}

uint64_t version_host_bytes(const struct site *site, const struct version *version) {
    AUTO_JSON json_t *metadata = read_metadata(site, version);
    return criu_image_bytes(json_object_get(metadata, "image"));
}
