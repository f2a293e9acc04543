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

void report_phases(json_t *phases) {
    const char *name, *separator = "  ";
    json_t *seconds;
    json_object_foreach(phases, name, seconds) {
        AUTO_FREE char *printable = text_printable(name);
        printf("%s%s %s", separator, printable,
               duration_text((uint64_t)(json_number_value(seconds) * NS_PER_S)).text);
        separator = ", ";
    }
    if (json_object_size(phases))
        putchar('\n');
}

static void print_operation(const struct member *member, const struct request *request,
                            uint64_t total_ns) {
    enum operation operation = request->operation;
    const struct report *report = &member->reply.report;
    const struct snapshot_info *info = &report->info;
    pid_t pid = member->process.pid;
    struct short_text total = duration_text(total_ns), stall = duration_text(report->stall_ns);
    if (report->already) {
        const char *until = request->saving.wakes_on_use ? "suspended, until it is used"
                                                         : "suspended, until it is resumed";
        print_line("Process %d is already %s", pid,
                   operation == OPERATION_SUSPEND ? until : "running");
        return;
    }

    if (operation == OPERATION_SNAPSHOT)
        print_line("Saved snapshot %s of process %d in %s, stalling it for %s", info->id, pid,
                   total.text, stall.text);
    else if (operation == OPERATION_SUSPEND)
        print_line("Suspended process %d to snapshot %s in %s, with the %s engine", pid, info->id,
                   total.text, report->engine);
    else
        print_line("%s process %d %s snapshot %s (%s) in %s",
                   operation == OPERATION_RESUME ? "Resumed" : "Rolled", pid,
                   operation == OPERATION_RESUME ? "from" : "back to", info->id,
                   size_text(info->device_bytes).text, total.text);
    if (operation == OPERATION_SNAPSHOT || operation == OPERATION_SUSPEND)
        print_line("  %s of device memory, %s changed, %s stored",
                   size_text(info->device_bytes).text, size_text(info->changed_bytes).text,
                   size_text(info->stored_bytes).text);
    AUTO_JSON json_t *phases = phases_json(member);
    report_phases(phases);
}

void report_operation(const struct job *job) {
    enum operation operation = job->request.operation;
    uint64_t total_ns = monotonic_ns() - job->start_ns;
    AUTO_JSON json_t *documents = json_array();
    for (struct member *member = job->members; member < job_end(job); member++) {
        if (output_is_json())
            json_add(documents, operation_json(member, operation, total_ns));
        else
            print_operation(member, &job->request, total_ns);

        const struct snapshot_info *info = &member->reply.report.info;
        AUTO_FREE char *reasons = text_one_line(info->reasons);
        if (*reasons && operation == OPERATION_SNAPSHOT)
            print_warning("snapshot %s can be inspected and rolled back to, but not replayed: %s",
                          info->id, reasons);
    }
    if (output_is_json())
        print_json(report_combine(TAKE(documents)));
}
