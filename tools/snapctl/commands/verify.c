/* `snapctl verify`: rehashes snapshots, and repairs or replays them. */
#include <inttypes.h>

#include "common/store/repair.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/progress.h"
#include "tools/snapctl/base/table.h"
#include "tools/snapctl/cli/parse_arguments.h"
#include "tools/snapctl/gpu/verify_by_replay.h"
#include "tools/snapctl/snapshot/name_report.h"
#include "tools/snapctl/snapshot/scrub.h"

#define REPAIR_ROUNDS_MAX 8 /* on a failing disk, a repair may not hold */

struct verification {
    char store_path[PATH_MAX];
    struct store *store;
    bool replay;
    int repaired_count; /* chunks, for the snapshot at hand */
    json_t *documents, *names;
    size_t count, failed_count;
    int worst; /* the first failure, or the first damage */
    char *worst_text;
};

static void verification_free(struct verification *verification) {
    store_close(verification->store);
    json_decref(verification->documents);
    json_decref(verification->names);
    free(verification->worst_text);
}

/* Images have a handle, and no address. */
static bool has_address(const struct record *record) {
    return record->type && record->type != RECORD_MODULE && record->type != RECORD_LIBRARY;
}

static char *damage_text(const struct damage *damage) {
    const struct record *record = damage->record;
    if (!record->type)
        return text_format("%s of %s: %s", size_text(damage->size).text, record->name,
                           damage->cause);
    const char *kind = record_type_name(record->type);
    struct short_text start = address_text(record->handle);
    AUTO_FREE char *owner =
        damage->pid ? text_format(" of process %" PRIu64, damage->pid) : must(strdup(""));
    if (!has_address(record))
        return text_format("the image of %s %s%s: %s", kind, start.text, owner, damage->cause);
    return text_format("%s at %s, in the %s at %s%s: %s", size_text(damage->size).text,
                       address_text(record->handle + damage->offset).text, kind, start.text, owner,
                       damage->cause);
}

static json_t *damages_json(const struct scrub *scrub) {
    json_t *documents = json_array();
    for (size_t i = 0; i < scrub->count; i++) {
        const struct damage *damage = &scrub->damages[i];
        const struct record *record = damage->record;
        json_t *address =
            has_address(record) ? json_address(record->handle + damage->offset) : json_null();
        json_add(documents,
                 json_pack("{sosososssoso}", "pid",
                           damage->pid ? json_count(damage->pid) : json_null(), "address", address,
                           "size", json_count(damage->size), "object",
                           record->type ? record_type_name(record->type) : record->name, "handle",
                           json_address(record->handle), "error", json_text(damage->cause)));
    }
    return documents;
}

static void print_verdict(const char *id, int result, const char *text, const struct scrub *scrub,
                          bool replayed, int repaired_count) {
    if (repaired_count)
        print_line("%s  healed   %d damaged chunk%s, from good copies in the store", id,
                   repaired_count, repaired_count == 1 ? "" : "s");
    if (result == 0)
        print_line("%s  ok       %s rehashed%s", id, size_text(scrub->read_bytes).text,
                   replayed ? ", and replayed" : "");
    else
        print_line("%s  %-7s  %s", id, result == -OUTCOME_DAMAGED ? "damaged" : "failed", text);

    struct table table = {.layout = "<", .indent = strlen(id) + 11, .limit = TABLE_ROWS_SHOWN};
    for (size_t i = 1; i < scrub->count; i++) {
        AUTO_FREE char *line = damage_text(&scrub->damages[i]);
        table_row(&table, line);
    }
    table_print(&table, stdout);
}

/* If `result` is a failure, failure_text() explains it. */
static void report(struct verification *verification, const char *id, int result,
                   const struct scrub *scrub) {
    const char *text = result < 0 ? failure_text() : NULL;
    bool replayed = verification->replay && result == 0;
    verification->count++;
    verification->failed_count += result < 0;
    if (result < 0 && (!verification->worst ||
                       (result == -OUTCOME_DAMAGED && verification->worst != -OUTCOME_DAMAGED))) {
        free(verification->worst_text);
        verification->worst_text = text_format("snapshot %s: %s", id, text);
        verification->worst = result;
    }

    if (output_is_json())
        json_add(verification->documents,
                 json_pack("{sosbsbsisososo}", "id", json_text(id), "ok", result == 0, "replayed",
                           replayed, "healed_chunks", verification->repaired_count, "read_bytes",
                           json_count(scrub->read_bytes), "error", json_text(text), "damage",
                           damages_json(scrub)));
    else
        print_verdict(id, result, text, scrub, replayed, verification->repaired_count);
}

static int examine(const struct verification *verification, const struct stored *stored,
                   struct scrub *scrub) {
    TRY(scrub_run(stored, scrub));
    if (scrub->count) {
        AUTO_FREE char *text = damage_text(&scrub->damages[0]);
        return fail(OUTCOME_DAMAGED, "%s", text);
    }
    if (!verification->replay)
        return 0;
    TRY(stored_check_replayable(stored));
    TRY(stored_check_trusted(verification->store_path, 0));
    progress_show_wait("Replaying");
    int result = verify_by_replay(stored->info->id, verification->store_path);
    progress_clear();
    return result;
}

static bool repair(struct verification *verification, const char *id) {
    progress_show_wait("Repairing");
    int result = store_repair(verification->store, id);
    progress_clear();
    if (result < 0)
        print_warning("%s", failure_text());
    verification->repaired_count += MAX(result, 0);
    return result > 0;
}

/* Fails only if the snapshot is no longer there. Returns 1, and reports nothing, if it has repaired
 * a part: that may have hidden others. */
static int verify_once(struct verification *verification, const char *id, bool may_repair) {
    AUTO_STORED struct stored stored = {0};
    CLEANUP(scrub_free) struct scrub scrub = {0};
    int result = stored_open_id(verification->store, id, &stored);
    if (result == -OUTCOME_MISSING)
        return result;
    if (result == 0)
        result = examine(verification, &stored, &scrub);
    bool has_repaired = false;
    if (result == -OUTCOME_DAMAGED && may_repair)
        KEEPING_FAILURE(has_repaired = repair(verification, id));
    if (!has_repaired)
        report(verification, id, result, &scrub);
    return has_repaired;
}

static int verify_one(struct verification *verification, const char *id) {
    int result = verify_once(verification, id, true);
    for (int round = 1; result == 1; round++)
        result = verify_once(verification, id, round < REPAIR_ROUNDS_MAX);
    verification->repaired_count = 0;
    return result;
}

static void report_unreadable(const char *id, void *verification) {
    (void)verify_once(verification, id, false);
}

static int verify_all(struct verification *verification) {
    AUTO_FREE struct snapshot_info *infos = NULL;
    size_t count;
    TRY(store_list(verification->store, report_unreadable, verification, &infos, &count));
    for (size_t i = 0; i < count; i++)
        (void)verify_one(verification, infos[i].id);
    if (!verification->count && !output_is_json())
        print_line("There are no snapshots in %s", verification->store_path);
    return name_report_read(verification->store, &verification->names);
}

/* Fails if a name is damaged, or has lost its snapshot. */
static int check_names(const json_t *names) {
    int result = 0;
    for (size_t i = 0; i < json_array_size(names); i++) {
        const char *error = json_string_value(json_object_get(json_array_get(names, i), "error"));
        if (error && !output_is_json())
            print_line("%-16s  damaged  %s", "a name", error);
        if (error)
            result = fail(OUTCOME_DAMAGED, "%s", error);
    }
    return result;
}

int command_verify(const struct arguments *arguments) {
    CLEANUP(verification_free)
    struct verification verification = {.replay = arguments->options[OPTION_REPLAY] != NULL,
                                        .documents = json_array()};
    TRY(arguments_store(arguments, verification.store_path));
    TRY(store_open(verification.store_path, STORE_READ, &verification.store));
    if (arguments->operands[0]) {
        struct snapshot_info info;
        TRY(stored_resolve(verification.store, arguments->operands[0], &info));
        TRY(verify_one(&verification, info.id));
    } else {
        TRY(verify_all(&verification));
    }

    int result = check_names(verification.names);
    if (output_is_json())
        print_json(json_pack("{sbsOsO*}", "ok", !verification.failed_count && result == 0,
                             "snapshots", verification.documents, "names", verification.names));
    const char *remedy = verification.worst == -OUTCOME_DAMAGED
                             ? "; pull it again if a remote has it, or else `snapctl forget` it"
                             : "";
    if (verification.failed_count > 1)
        return fail(-verification.worst, "%zu of %zu snapshots did not pass, such as %s%s",
                    verification.failed_count, verification.count, verification.worst_text, remedy);
    return verification.worst ? fail(-verification.worst, "%s%s", verification.worst_text, remedy)
                              : result;
}
