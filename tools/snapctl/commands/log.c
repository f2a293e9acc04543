/* `snapctl log`: prints a snapshot's log as driver calls. */
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/cli/parse_arguments.h"
#include "tools/snapctl/snapshot/log_trace.h"
#include "tools/snapctl/snapshot/open.h"

static void print_call(const struct record *record, const char *call, void *context) {
    (void)record;
    (void)context;
    print_line("%s", call);
}

static void add_call(const struct record *record, const char *call, void *calls) {
    json_add(calls, json_pack("{sosssoso}", "call", json_text(call), "object",
                              record_type_name(record->type), "handle",
                              record->handle ? json_address(record->handle) : json_null(), "name",
                              json_text(record->name)));
}

int command_log(const struct arguments *arguments) {
    char store[PATH_MAX];
    AUTO_STORED struct stored stored = {0};
    TRY(arguments_store(arguments, store));
    TRY(stored_open(store, arguments->operands[0], &stored));

    if (output_is_json()) {
        json_t *calls = json_array();
        log_trace(&stored.log, add_call, calls);
        print_json(calls);
    } else {
        log_trace(&stored.log, print_call, NULL);
    }
    AUTO_FREE char *reasons = text_one_line(stored.info->reasons);
    if (*reasons)
        print_warning("these calls would not rebuild everything: %s", reasons);
    return 0;
}
