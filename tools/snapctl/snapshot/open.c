#include "tools/snapctl/snapshot/open.h"

#include <unistd.h>

#include "common/settings/agent_socket.h"
#include "common/settings/parse_values.h"
#include "common/store/open.h"
#include "tools/snapctl/base/command_line.h"
#include "tools/snapctl/base/output.h"

#define ORDER(a, b) (((a) > (b)) - ((a) < (b)))

const struct block_kind block_kinds[] = {
    {RECORD_ALLOCATION, "allocations", "Allocations"},
    {RECORD_MAPPING, "mappings", "Mappings"},
    {RECORD_MANAGED, "managed", "Managed blocks"},
    {RECORD_PINNED, "pinned", "Pinned blocks"},
    {RECORD_GLOBAL, "globals", "Globals"},
};

static void warn_of_passing_over(const char *id, void *name) {
    (void)id;
    print_warning("'%s' passes over a snapshot that may be newer: %s", (const char *)name,
                  failure_text());
}

char *stored_suggest_other_store(const char *store_path) {
    char path[PATH_MAX];
    if (!agent_is_set_up() &&
        (setting_get("GPUSNAP_STORE") || default_store(path) < 0 || strcmp(path, store_path) != 0))
        return NULL;
    if (geteuid() != 0) {
        AUTO_FREE char *command =
            command_line_text((struct command_line){{"list"}, .needs_root = true});
        return text_format("what was dumped with sudo is in root's store, which `%s` shows",
                           command);
    }
    if (sudo_user() && access(AGENT_FOLDER, F_OK) == 0)
        return must(strdup("what was dumped without sudo is in the agent's store, so try without"));
    if (!sudo_user() || !usual_store_of(getpwnam(sudo_user()), path) || access(path, F_OK) < 0 ||
        strcmp(path, store_path) == 0)
        return NULL;
    AUTO_FREE char *command = command_line_text((struct command_line){{"list"}, .store = path});
    return text_format("what was saved without sudo is in %s's store, which `%s` shows",
                       sudo_user(), command);
}

/* Adds a remedy to the store's failure, unless that has one. `listing` shows what there is. */
static int explain_missing(struct store *store, const char *name, struct command_line listing) {
    AUTO_FREE char *cause = must(strdup(failure_text()));
    AUTO_FREE struct snapshot_info *infos = NULL;
    size_t count = 0;
    if (strchr(cause, ';') || store_list(store, NULL, NULL, &infos, &count) < 0)
        return fail(OUTCOME_MISSING, "%s", cause);
    struct suggestion suggestion = {.typed = name};
    for (size_t i = 0; i < count; i++)
        if (*infos[i].tag)
            suggestion_offer(&suggestion, infos[i].tag);
    if (suggestion.best)
        return fail(OUTCOME_MISSING, "%s; did you mean '%s'?", cause, suggestion.best);
    AUTO_FREE char *elsewhere = listing.store ? stored_suggest_other_store(store->path) : NULL;
    if (!count)
        return fail(OUTCOME_MISSING, "%s; %s", cause,
                    elsewhere ?: "it is empty, and `snapctl dump PID` makes one");
    AUTO_FREE char *command = command_line_text(listing);
    return fail(OUTCOME_MISSING, "%s; `%s` shows what is there%s%s", cause, command,
                elsewhere ? ", and " : "", elsewhere ?: "");
}

static int resolve(struct store *store, const char *name, struct command_line listing,
                   struct snapshot_info *ret_info) {
    int result = store_find(store, name, ret_info);
    TRY(result == -OUTCOME_MISSING ? explain_missing(store, name, listing) : result);
    if (strncasecmp(ret_info->id, name, strlen(name)) == 0)
        return 0;
    AUTO_FREE struct snapshot_info *infos = NULL;
    size_t count;
    return store_list(store, warn_of_passing_over, (void *)name, &infos, &count);
}

int stored_resolve(struct store *store, const char *name, struct snapshot_info *ret_info) {
    return resolve(store, name, (struct command_line){{"list"}, .store = store->path}, ret_info);
}

int stored_resolve_remote(struct store *listed, const char *name, struct snapshot_info *ret_info) {
    return resolve(listed, name, (struct command_line){.words = {"list", "--remote", listed->path}},
                   ret_info);
}

int stored_find(const char *store_path, const char *name, struct snapshot_info *ret_info) {
    CLEANUP(store_close_pointed) struct store *store = NULL;
    TRY(store_open(store_path, STORE_READ, &store));
    return stored_resolve(store, name, ret_info);
}

int stored_open_id(struct store *store, const char *id, struct stored *stored) {
    TRY(snapshot_open(store, id, &stored->snapshot));
    stored->info = snapshot_info(stored->snapshot);
    return log_read(stored->snapshot, &stored->log);
}

int stored_open(const char *store_path, const char *name, struct stored *stored) {
    CLEANUP(store_close_pointed) struct store *store = NULL;
    struct snapshot_info info;
    TRY(store_open(store_path, STORE_READ, &store));
    TRY(stored_resolve(store, name, &info));
    return stored_open_id(store, info.id, stored);
}

static void warn_of_unreadable(const char *id, void *context) {
    (void)context;
    print_warning("cannot tell whether %s came just before it: %s", id, failure_text());
}

int stored_open_earlier(const char *store_path, const struct snapshot_info *later,
                        struct stored *stored) {
    CLEANUP(store_close_pointed) struct store *store = NULL;
    AUTO_FREE struct snapshot_info *infos = NULL;
    size_t count;
    TRY(store_open(store_path, STORE_READ, &store));
    TRY(store_list(store, warn_of_unreadable, NULL, &infos, &count));
    while (count--) {
        const struct snapshot_info *info = &infos[count];
        if (info->created_ns < later->created_ns && info->pid == later->pid &&
            strcmp(info->command, later->command) == 0)
            return stored_open_id(store, info->id, stored);
    }
    return 0;
}

void stored_close(struct stored *stored) {
    log_free(&stored->log);
    snapshot_close(stored->snapshot);
    *stored = (struct stored){0};
}

int stored_check_replayable(const struct stored *stored) {
    const struct snapshot_info *info = stored->info;
    AUTO_FREE char *reasons = text_one_line(info->reasons);
    if (*reasons)
        return fail(OUTCOME_REFUSED, "snapshot %s cannot be replayed: %s", info->id, reasons);

    uint64_t counts[RECORD_TYPE_END];
    log_count_objects(&stored->log, counts);
    if (counts[RECORD_REGISTERED])
        return fail(OUTCOME_REFUSED,
                    "snapshot %s cannot be replayed in a new process: it has host memory "
                    "registered with cuMemHostRegister, which belonged to the old one",
                    info->id);
    if (counts[RECORD_GRAPH] || counts[RECORD_GRAPH_EXEC])
        return fail(OUTCOME_REFUSED,
                    "snapshot %s cannot be replayed in a new process: it has CUDA graphs, whose "
                    "nodes only a dump holds",
                    info->id);
    return 0;
}

int stored_check_trusted(const char *store_path, uint32_t uid) {
    CLEANUP(store_close_pointed) struct store *store = NULL;
    TRY(store_open(store_path, STORE_READ, &store));
    if (geteuid() != 0 || store_is_owned_by(store, 0) || store_is_owned_by(store, uid))
        return 0;
    return fail(OUTCOME_REFUSED,
                "%s belongs to another user, who could make a snapshot run anything; run snapctl "
                "as that user, or copy the snapshot with push and pull if you trust it",
                store_path);
}

void log_count_objects(const struct log *log, uint64_t ret_counts[RECORD_TYPE_END]) {
    memset(ret_counts, 0, RECORD_TYPE_END * sizeof *ret_counts);
    for (size_t i = 0; i < log->count; i++)
        ret_counts[log->records[i].type]++;
}

static struct block block_of(const struct log *log, const struct record *record) {
    struct block block = {.address = record->handle,
                          .size = record->content.size,
                          .blob = &record->content,
                          .record = record};
    if (record->type == RECORD_ALLOCATION) {
        const struct record *region = log_record(log, record->source);
        block.size = record->memory.size;
        block.blob = &region->content;
        block.offset = record->handle - region->handle;
    } else if (record->type == RECORD_MAPPING) {
        block.size = record->mapping.size;
        block.blob = &log_record(log, log_record(log, record->source)->source)->content;
        block.offset = record->mapping.offset;
    } else if (record->type == RECORD_MANAGED) {
        block.size = record->driver_block.size;
    } else if (record->type == RECORD_GLOBAL) {
        const struct record *module = log_record(log, record->owner);
        block.image = (module->source ? log_record(log, module->source) : module)->content.root;
    }
    return block;
}

int block_compare(const struct block *a, const struct block *b) {
    if (a->record->type != RECORD_GLOBAL)
        return ORDER(a->address, b->address);
    int order = strcmp(a->record->name, b->record->name);
    return order ? order : memcmp(&a->image, &b->image, sizeof a->image);
}

/* The globals of an image that was loaded twice stay in the order of the log. */
static int sort_order(const void *first, const void *second) {
    const struct block *a = first, *b = second;
    int order = block_compare(a, b);
    return order ? order : ORDER(a->record, b->record);
}

struct block *log_blocks(const struct log *log, enum record_type type, size_t *ret_count) {
    struct block *blocks = allocate(log->count, sizeof *blocks);
    size_t count = 0;
    for (size_t i = 0; i < log->count; i++)
        if (log->records[i].type == type)
            blocks[count++] = block_of(log, &log->records[i]);
    qsort(blocks, count, sizeof *blocks, sort_order);
    *ret_count = count;
    return blocks;
}
