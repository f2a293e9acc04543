#include "tools/snapctl/snapshot/pin_holders.h"

#include <sys/stat.h>
#include <unistd.h>

#include "common/store/open.h"
#include "tools/snapctl/base/folder_listing.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/procfs.h"

/* The name comes first, since looking at a stranger's file could hang on its file system. */
static const struct usage_entry *entry_behind(const struct usage *usage, int folder,
                                              const char *link) {
    char path[PATH_MAX] = "";
    const char *slash =
        readlinkat(folder, link, path, sizeof path - 1) < 0 ? NULL : strrchr(path, '/');
    uint64_t id;
    struct stat status;
    if (!slash || !file_name_parse(slash + 1, SNAPSHOT_SUFFIX, &id) ||
        fstatat(folder, link, &status, 0) < 0)
        return NULL;
    for (size_t i = 0; i < usage->count; i++) {
        const struct usage_entry *entry = &usage->entries[i];
        if (entry->is_pinned && entry->device == status.st_dev && entry->inode == status.st_ino)
            return entry;
    }
    return NULL;
}

static void add_holder(json_t *holders, pid_t pid) {
    const json_t *last = json_array_get(holders, json_array_size(holders) - 1);
    if (last && json_number(last, "pid") == (uint64_t)pid)
        return;
    AUTO_FREE char *command = process_command(pid);
    json_add(holders, json_pack("{siso}", "pid", pid, "command", json_text(command)));
}

static void search_process(const struct usage *usage, pid_t pid, json_t *pins) {
    AUTO_LISTING struct listing fds = listing_read(AT_FDCWD, process_path(pid, "fd").text);
    for (int i = 0; i < fds.count; i++) {
        const struct usage_entry *entry = entry_behind(usage, fds.fd, fds.entries[i]->d_name);
        if (entry)
            add_holder(json_object_get(pins, entry->info.id), pid);
    }
}

json_t *pins_find(const struct usage *usage) {
    json_t *pins = must(json_object());
    for (size_t i = 0; i < usage->count; i++)
        if (usage->entries[i].is_pinned)
            json_put(pins, usage->entries[i].info.id, json_array());
    CLEANUP(process_list_free) struct process_list processes = {0};
    if (json_object_size(pins) && process_list_read(&processes) == 0)
        for (size_t i = 0; i < processes.count; i++)
            search_process(usage, processes.items[i].pid, pins);
    return pins;
}

char *pins_text(const json_t *pins, const char *id) {
    const json_t *holders = json_object_get(pins, id);
    char *text = NULL;
    for (size_t i = 0; i < json_array_size(holders); i++) {
        const json_t *holder = json_array_get(holders, i);
        const char *command = json_string_value(json_object_get(holder, "command"));
        AUTO_FREE char *before = text;
        text = text_format("%s%sprocess %d (%.60s)", before ? before : "", before ? ", " : "",
                           (int)json_number(holder, "pid"), command ? command : "?");
    }
    return text ? text : must(strdup("a process that cannot be seen from here"));
}
