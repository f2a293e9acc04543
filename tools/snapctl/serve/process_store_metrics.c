#include "tools/snapctl/serve/process_store_metrics.h"

#include <sys/stat.h>
#include <unistd.h>

#include "tools/snapctl/base/folder_listing.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/client/operation.h"
#include "tools/snapctl/serve/prometheus.h"

static json_t *process_labels(const struct member *member) {
    return json_pack("{ss}", "pid", number_text((uint64_t)member->process.pid).text);
}

/* The lasting states are always there, so that a rule can compare them with 0. */
static void add_state(json_t *metrics, json_t *labels, const char *state) {
    static const char *const lasting[] = {"running", "suspended", "locked", "lost", "unknown"};
    const char *help = "1 for the state that the process is in.";
    for (size_t i = 0; i < COUNT_OF(lasting); i++)
        if (strcmp(state, lasting[i]) != 0)
            prometheus_add_with(metrics, "process_state", help, labels, "state", lasting[i],
                                json_count(0));
    prometheus_add_with(metrics, "process_state", help, labels, "state", state, json_count(1));
}

static void add_status(json_t *metrics, const struct member *member) {
    const struct process_status *status = &member->reply.status;
    AUTO_JSON json_t *labels = process_labels(member);
    /* Not its title, which may hold its arguments. */
    AUTO_FREE char *program = process_program_name(member->process.pid);
    prometheus_add_with(metrics, "process_info", "A process that uses the GPU under gpusnap.",
                        labels, "command", program, json_count(1));
    add_state(metrics, labels, status->state);
    if (member->reply.outcome != OUTCOME_DONE)
        return;
    prometheus_add(metrics, "process_suspendable", "Whether an engine could suspend it.", labels,
                   json_count(*status->engine != '\0'));
    prometheus_add(metrics, "process_device_bytes", "Its device memory, also while suspended.",
                   labels, json_count(status->device_bytes));
    prometheus_add(metrics, "process_pinned_bytes", "Its pinned host memory.", labels,
                   json_count(status->pinned_bytes));
    prometheus_add(metrics, "process_ram_tier_bytes", "The size of its RAM tier.", labels,
                   json_count(status->ram_bytes));
    prometheus_add(metrics, "process_launches_total", "Its launches.", labels,
                   json_count(status->launches));
    prometheus_add(metrics, "process_replays_total", "Replays of its log.", labels,
                   json_count(status->replays));
}

void metrics_add_stats(json_t *metrics, json_t *labels, const struct stats *stats) {
    static const char *const names[OPERATION_END] = {
        [OPERATION_SNAPSHOT] = "snapshot", [OPERATION_SUSPEND] = "suspend",
        [OPERATION_RESUME] = "resume",     [OPERATION_ROLL_BACK] = "roll_back",
        [OPERATION_LOCK] = "lock",         [OPERATION_UNLOCK] = "unlock",
        [OPERATION_DUMP] = "dump",
    };
    for (enum operation each = OPERATION_SNAPSHOT; each < OPERATION_END; each++) {
        prometheus_add_with(metrics, "process_operations_total", "Operations that were done.",
                            labels, "operation", names[each],
                            json_count(stats->operations[each].done));
        prometheus_add_with(metrics, "process_operation_seconds_total",
                            "The time of the operations that were done.", labels, "operation",
                            names[each], json_seconds(stats->operations[each].total_ns));
        prometheus_add_with(metrics, "process_operation_failures_total", "Operations that failed.",
                            labels, "operation", names[each],
                            json_count(stats->operations[each].failed));
    }
    prometheus_add(metrics, "process_stored_bytes_total", "What it has added to stores.", labels,
                   json_count(stats->stored_bytes));
    prometheus_add(metrics, "process_idle_sleeps_total", "Suspends for being idle.", labels,
                   json_count(stats->idle_sleeps));
    prometheus_add(metrics, "process_evictions_total", "Suspends to make room in its pool.", labels,
                   json_count(stats->evictions));
    prometheus_add_wakes(metrics, "process_wake_seconds", "How long the call that woke it waited.",
                         labels, stats->wakes, stats->wake_ns);
}

int metrics_add_processes(json_t *metrics, uint64_t patience_ms) {
    AUTO_JOB struct job job = job_new(patience_ms);
    TRY(job_ask_everyone(&job));
    size_t count = 0;
    for (const struct member *member = job.members; member < job_end(&job); member++) {
        if (member->reply.outcome == OUTCOME_MISSING)
            continue; /* it ended meanwhile */
        add_status(metrics, member);
        count++;
    }
    prometheus_add(metrics, "processes", "Processes that use the GPU under gpusnap.", NULL,
                   json_count(count));

    (void)job_step(&job, NULL, STEP_STATS, patience_ms);
    for (const struct member *member = job.members; member < job_end(&job); member++) {
        AUTO_JSON json_t *labels = process_labels(member);
        if (member->reached == STEP_STATS)
            metrics_add_stats(metrics, labels, &member->reply.stats);
    }
    return 0;
}

static uint64_t folder_bytes(const char *store, const char *name) {
    AUTO_FREE char *path = text_format("%s/%s", store, name);
    AUTO_LISTING struct listing files = listing_read(AT_FDCWD, path);
    uint64_t bytes = 0;
    struct stat status;
    for (int i = 0; i < files.count; i++)
        if (fstatat(files.fd, files.entries[i]->d_name, &status, 0) == 0 && S_ISREG(status.st_mode))
            bytes += (uint64_t)status.st_size;
    return bytes;
}

static void count_unreadable(const char *id, void *count) {
    (void)id;
    ++*(size_t *)count;
}

static void add_kind(json_t *metrics, json_t *store_labels, enum snapshot_kind kind,
                     const struct snapshot_info *infos, size_t info_count) {
    AUTO_JSON json_t *labels = json_copy(store_labels), *newest = json_object();
    json_put(labels, "kind", json_string(kind == SNAPSHOT_PROCESS ? "process" : "gpu"));
    size_t count = 0;
    for (size_t i = 0; i < info_count; i++) {
        if (infos[i].kind != kind)
            continue;
        AUTO_FREE char *tag = text_valid(infos[i].tag);
        json_put(newest, tag, json_count(infos[i].created_ns / NS_PER_S));
        count++;
    }
    prometheus_add(metrics, "store_snapshots", "Snapshots in the store.", labels,
                   json_count(count));
    const char *tag;
    json_t *time;
    json_object_foreach(newest, tag, time) {
        prometheus_add_with(metrics, "store_newest_timestamp_seconds",
                            "When the tag's newest snapshot was made.", labels, "tag", tag,
                            json_incref(time));
    }
}

int metrics_add_store(json_t *metrics, const char *path) {
    CLEANUP(store_close_pointed) struct store *store = NULL;
    AUTO_FREE struct snapshot_info *infos = NULL;
    size_t count, unreadable_count = 0;
    TRY(store_open(path, STORE_READ, &store));
    TRY(store_list(store, count_unreadable, &unreadable_count, &infos, &count));
    AUTO_JSON json_t *labels = json_pack("{so}", "store", json_text(path));
    add_kind(metrics, labels, SNAPSHOT_GPU, infos, count);
    add_kind(metrics, labels, SNAPSHOT_PROCESS, infos, count);
    prometheus_add(metrics, "store_unreadable_snapshots", "Snapshot files that cannot be read.",
                   labels, json_count(unreadable_count));
    prometheus_add(metrics, "store_bytes", "The size of its packs and snapshot files.", labels,
                   json_count(folder_bytes(path, "packs") + folder_bytes(path, "snapshots")));
    return 0;
}
