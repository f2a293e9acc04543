#include "tools/snapctl/snapshot/retention.h"

#include <unistd.h>

#include "common/settings/parse_values.h"
#include "common/store/manifest.h"
#include "common/store/retention.h"
#include "tools/snapctl/base/caller.h"
#include "tools/snapctl/base/folder_listing.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/procfs.h"
#include "tools/snapctl/base/tmpdir.h"

#define VARIABLE "GPUSNAP_KEEP"

/* Short, since the program may be waiting to hear that its dump is done. */
#define PATIENCE_NS (5 * NS_PER_S)

/* A pid comes round again, and so does a namespace's inode. */
struct lineage dump_lineage(pid_t root, struct lineage lineage) {
    struct process process = {0};
    (void)process_read(root, &process);
    const uint64_t names[] = {current_boot().low, process_namespace(root, "pid"),
                              (uint64_t)process.inner_pid,
                              process_stat_field(root, STAT_START_TIME)};
    if (lineage_is_known(&lineage))
        lineage.tree = hash_of(names, sizeof names).low | 1;
    return lineage;
}

/* Its part has the setting, unless its library is older. setproctitle wipes it from /proc. */
uint64_t dump_retention_setting(pid_t pid, const struct snapshot *part) {
    struct process process;
    bool has_say = process_read(pid, &process) == 0 && (caller || process.uid == geteuid());
    if (has_say && snapshot_manifest(part)->keep)
        return snapshot_manifest(part)->keep;
    AUTO_FREE char *its_own = has_say ? process_variable(pid, VARIABLE) : NULL;
    const char *text = its_own ? its_own : setting_get(VARIABLE);
    uint64_t count = 0;
    if (text && parse_keep(text, &count) < 0 && !its_own) /* the library has named its own */
        print_warning("ignoring " VARIABLE ": %s", failure_text());
    return count;
}

static int drop_surplus(const char *store_path, const struct snapshot_info *fresh, uint64_t count) {
    CLEANUP(store_close_pointed) struct store *store = NULL;
    TRY(store_open(store_path, STORE_READ, &store));
    int forgotten =
        count ? retention_apply(store, (struct retention){count, .fresh = fresh->id}) : 0;
    TRY(forgotten);
    if (!forgotten) /* the dump may have ended a sleeper */
        return store_forget_strays(store) > 0 ? store_gc(store) : 0;
    struct gc_options gc_options = {.deadline_ns = monotonic_ns() + PATIENCE_NS};
    TRY(store_gc_with(store, &gc_options));
    if (gc_options.met_writer)
        return fail(OUTCOME_RETRY, "the store is being written");
    return 0;
}

void dump_retention_apply(const char *store_path, const struct snapshot_info *fresh,
                          uint64_t count) {
    if (drop_surplus(store_path, fresh, count) < 0 && count)
        print_warning(VARIABLE " has freed no space: %s", failure_text());
}

void scratch_stores_gc(const char *store_path) {
    AUTO_LISTING struct listing all = listing_read(AT_FDCWD, store_path);
    for (int i = 0; i < all.count; i++) {
        const char *name = all.entries[i]->d_name;
        if (!text_starts_with(name, SCRATCH_PREFIX))
            continue;
        AUTO_CLOSE int scratch = folder_open_nofollow(all.fd, name);
        AUTO_CLOSE int folder = folder_open_nofollow(scratch, "store");
        CLEANUP(store_close_pointed) struct store *store = NULL;
        if (folder >= 0 && store_open_folder(folder, name, STORE_READ, &store) == 0)
            (void)store_gc(store);
    }
}
