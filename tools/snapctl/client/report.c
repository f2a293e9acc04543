#include "tools/snapctl/client/report.h"

#include "tools/snapctl/base/output.h"
#include "tools/snapctl/snapshot/output_format.h"

json_t *report_combine(json_t *documents) {
    json_t *combined = json_copy(json_array_get(documents, 0));
    if (json_array_size(documents) == 1) {
        json_decref(documents);
        return combined;
    }
    static const char *const summed[] = {"device_bytes", "pinned_bytes", "ram_bytes",
                                         "changed_bytes", "stored_bytes"};
    for (size_t key = 0; key < COUNT_OF(summed); key++) {
        json_int_t sum = 0;
        for (size_t i = 0; i < json_array_size(documents); i++)
            sum += json_integer_value(json_object_get(json_array_get(documents, i), summed[key]));
        if (json_object_get(combined, summed[key]))
            json_put(combined, summed[key], json_integer(sum));
    }
    json_put(combined, "processes", documents);
    return combined;
}

static const char *const feature_names[FEATURE_COUNT] = {"replay", "driver", "memory", "snapshot",
                                                         "dump"};

json_t *report_status_json(const struct member *member) {
    const struct process_status *status = &member->reply.status;
    AUTO_FREE char *command = process_command(member->process.pid);
    json_t *document = json_object();
    json_put(document, "pid", json_integer(member->process.pid));
    json_put(document, "command", json_text(command));
    json_put(document, "state", json_text(status->state));
    json_put(document, "wakes_on_use", json_boolean(status->wakes_on_use));
    json_put(document, "idle_s",
             status->idle_ms ? json_real((double)status->idle_ms / 1000) : json_null());
    json_put(document, "pool", json_text(status->pool));
    json_put(document, "engine", json_text(status->engine));
    json_put(document, "reasons", json_lines(status->reasons));
    json_t *possible = json_array();
    for (enum feature feature = 0; feature < FEATURE_COUNT; feature++)
        if (status->possible >> feature & 1)
            json_add(possible, json_string(feature_names[feature]));
    json_put(document, "possible", possible);
    json_put(document, "device_bytes", json_count(status->device_bytes));
    json_put(document, "pinned_bytes", json_count(status->pinned_bytes));
    json_put(document, "ram_bytes", json_count(status->ram_bytes));
    json_put(document, "launches", json_count(status->launches));
    json_put(document, "replays", json_count(status->replays));
    json_put(document, "signal", json_text(status->signal));
    json_put(document, "snapshot", json_text(status->snapshot));
    json_put(document, "store", json_text(status->store));
    json_put(document, "objects", describe_objects_json(status->objects));
    return document;
}

static json_t *phases_json(const struct member *member) {
    json_t *phases = json_object();
    job_add_phases(&(struct job){.members = (struct member *)member, .count = 1}, phases);
    return phases;
}

static json_t *operation_json(const struct member *member, enum operation operation,
                              uint64_t total_ns) {
    const struct report *report = &member->reply.report;
    json_t *document = *report->info.id ? describe_snapshot_json(&report->info) : json_object();
    json_put(document, "pid", json_integer(member->process.pid));
    if (operation == OPERATION_SUSPEND || operation == OPERATION_RESUME) {
        json_put(document, "engine", json_text(report->engine));
        json_put(document, "already", json_boolean(report->already));
    } else {
        json_put(document, "stall_s", json_seconds(report->stall_ns));
    }
    json_put(document, "total_s", json_seconds(total_ns));
    json_put(document, "phases", phases_json(member));
    return document;
}

/* `who` is one process, or all of a job's. */
static void print_result(const struct request *request, const struct report *report,
                         const char *who, uint64_t device_bytes, uint64_t total_ns) {
    const char *id = report->info.id;
    struct short_text total = duration_text(total_ns);
    struct size_text size = size_text(device_bytes);
    const char *until = request->saving.wakes_on_use ? "suspended, until it is used"
                                                     : "suspended, until it is resumed";
    const char *left = strcmp(report->engine, "memory") == 0
                           ? "; the memory engine leaves its context on the GPU"
                           : "";
    if (report->already)
        print_line("Nothing to do: %s is already %s", who,
                   request->operation == OPERATION_SUSPEND ? until : "running");
    else if (request->operation == OPERATION_SUSPEND)
        print_line("Suspended %s (%s) in %s%s", who, size.text, total.text, left);
    else if (request->operation == OPERATION_RESUME)
        print_line("Resumed %s (%s) in %s", who, size.text, total.text);
    else if (request->operation == OPERATION_SNAPSHOT)
        print_line("Saved snapshot %s of %s (%s) in %s; it paused for %s", id, who, size.text,
                   total.text, duration_text(report->stall_ns).text);
    else
        print_line("Rolled %s back to snapshot %s (%s) in %s", who, id, size.text, total.text);
}

static void print_member(const struct job *job, const struct member *member, uint64_t total_ns) {
    enum operation operation = job->request.operation;
    const struct report *report = &member->reply.report;
    const struct snapshot_info *info = &report->info;
    print_result(&job->request, report, short_text("process %d", member->process.pid).text,
                 info->device_bytes, total_ns);
    if (report->already)
        return;
    if (output_is_verbose() && (operation == OPERATION_SUSPEND || operation == OPERATION_RESUME))
        print_line("  snapshot %s, with the %s engine", info->id, report->engine);
    if (operation == OPERATION_SNAPSHOT || (output_is_verbose() && operation == OPERATION_SUSPEND))
        print_line("  %s changed, %s stored", size_text(info->changed_bytes).text,
                   size_text(info->stored_bytes).text);
    AUTO_JSON json_t *phases = phases_json(member);
    print_phases(stdout, phases);
}

/* Each process has a snapshot of its own, whose id the user needs. Other results fit one line. */
static void print_job(const struct job *job, uint64_t total_ns) {
    if (job->count == 1 || output_is_verbose() || job->request.operation == OPERATION_SNAPSHOT) {
        for (const struct member *member = job->members; member < job_end(job); member++)
            print_member(job, member, total_ns);
        return;
    }
    const struct report *shown = &job->members->reply.report;
    uint64_t device_bytes = 0;
    for (const struct member *member = job->members; member < job_end(job); member++) {
        const struct report *report = &member->reply.report;
        if (report->already)
            continue;
        device_bytes += report->info.device_bytes;
        if (shown->already || strcmp(report->engine, "memory") == 0)
            shown = report;
    }
    print_result(&job->request, shown, short_text("a job of %zu processes", job->count).text,
                 device_bytes, total_ns);
}

void report_operation(const struct job *job) {
    enum operation operation = job->request.operation;
    uint64_t total_ns = monotonic_ns() - job->start_ns;
    AUTO_JSON json_t *documents = json_array();
    if (!output_is_json())
        print_job(job, total_ns);
    for (struct member *member = job->members; member < job_end(job); member++) {
        if (output_is_json())
            json_add(documents, operation_json(member, operation, total_ns));

        const struct snapshot_info *info = &member->reply.report.info;
        AUTO_FREE char *reasons = text_one_line(info->reasons);
        if (*reasons && operation == OPERATION_SNAPSHOT)
            print_warning("snapshot %s can be inspected and rolled back to, but not replayed: %s",
                          info->id, reasons);
    }
    if (output_is_json())
        print_json(report_combine(TAKE(documents)));
}
