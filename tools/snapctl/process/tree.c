#include "tools/snapctl/process/tree.h"

#include <dirent.h>
#include <errno.h>
#include <inttypes.h>
#include <linux/magic.h>
#include <sys/syscall.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "tools/snapctl/base/output.h"

#define DELETED " (deleted)"

pid_t tree_root(pid_t pid) {
    while (process_shares(pid, "exe")) {
        AUTO_FREE pid_t *children = process_children(pid);
        if (!*children)
            break;
        pid = *children;
    }
    return pid;
}

static bool has_that_name(const struct holding *holding) {
    AUTO_FREE char *path = text_format("/proc/%d/root%s", holding->process->pid, holding->target);
    struct stat status;
    return stat(path, &status) == 0 && status.st_ino == holding->status.stx_ino;
}

static void strip_deleted(struct holding *holding) {
    size_t length = strlen(holding->target);
    char *suffix = holding->target + length - MIN(length, strlen(DELETED));
    holding->deleted = strcmp(suffix, DELETED) == 0 && !has_that_name(holding);
    if (holding->deleted)
        *suffix = '\0';
}

/* Takes over the link. A running process may let go of the thing at any moment. */
static int add_holding(struct tree *tree, struct holding holding) {
    AUTO_FREE char *link = holding.link;
    char target[PATH_MAX + sizeof DELETED] = "";
    struct stat own;
    if (readlink(link, target, sizeof target - 1) < 0 || lstat(link, &own) < 0 ||
        statx(AT_FDCWD, link, 0, STATX_BASIC_STATS | STATX_MNT_ID, &holding.status) < 0)
        return errno == ENOENT || errno == ESRCH ? 0 : fail_errno(errno, "cannot look at %s", link);
    TRY(array_reserve(&tree->holdings, &tree->capacity, tree->count + 1, sizeof holding));
    holding.link = TAKE(link);
    holding.target = must(strdup(target));
    holding.readable = own.st_mode & S_IRUSR;
    holding.writable = own.st_mode & S_IWUSR && holding.fd != HELD_AS_FOLDER;
    holding.shared &= holding.writable;
    strip_deleted(&holding);
    tree->holdings[tree->count++] = holding;
    return 0;
}

static int read_descriptors(struct tree *tree, const struct process *process) {
    AUTO_FREE char *path = text_format("/proc/%d/fd", process->pid);
    DIR *folder = opendir(path);
    int result = 0;
    for (const struct dirent *entry; folder && result == 0 && (entry = readdir(folder));)
        if (entry->d_name[0] != '.')
            result = add_holding(tree, (struct holding){
                                           .process = process,
                                           .fd = (int)strtol(entry->d_name, NULL, 10),
                                           .link = text_format("%s/%s", path, entry->d_name),
                                       });
    if (folder)
        (void)closedir(folder);
    return result;
}

/* A line reads "START-END rw-s OFFSET DEVICE INODE PATH". Of a run with one file, one will do. */
static int read_mappings(struct tree *tree, const struct process *process) {
    AUTO_FCLOSE FILE *maps = process_open(process->pid, "maps");
    AUTO_FREE char *line = NULL, *previous = NULL;
    for (size_t capacity = 0; maps && getline(&line, &capacity, maps) > 0;) {
        char *rest;
        uint64_t start = strtoull(line, &rest, 16), end = strtoull(rest + 1, &rest, 16);
        bool shared = rest[strlen(" rw-")] == 's';
        (void)strtoull(rest + strlen(" rw-s"), &rest, 16);
        if (strncmp(rest, " 00:00 ", strlen(" 00:00 ")) == 0 ||
            (!shared && previous && strcmp(previous, rest) == 0))
            continue;
        free(previous);
        previous = must(strdup(rest));
        char *link =
            text_format("/proc/%d/map_files/%" PRIx64 "-%" PRIx64, process->pid, start, end);
        TRY(add_holding(tree, (struct holding){process, HELD_AS_MAPPING, link, .shared = shared}));
    }
    return 0;
}

static void mark_foreign(struct tree *tree) {
    AUTO_JSON json_t *mounts = json_object();
    AUTO_FCLOSE FILE *file = process_open(tree->processes.items->pid, "mountinfo");
    AUTO_FREE char *line = NULL;
    for (size_t capacity = 0; file && getline(&line, &capacity, file) > 0;)
        json_put(mounts, number_text(strtoull(line, NULL, 10)).text, json_true());
    for (size_t i = 0; i < tree->count; i++)
        tree->holdings[i].foreign =
            !json_object_get(mounts, number_text(tree->holdings[i].status.stx_mnt_id).text);
}

static int read_processes(pid_t root, struct process_list *processes) {
    CLEANUP(process_list_free) struct process_list all = {0};
    TRY(process_list_read(&all));
    processes->items = allocate(all.count + 1, sizeof *processes->items);
    TRY(process_read(root, &processes->items[processes->count++]));
    for (size_t i = 0; i < all.count; i++)
        if (all.items[i].pid != root && process_is_under(&all, &all.items[i], root))
            processes->items[processes->count++] = all.items[i];
    return 0;
}

int tree_read(pid_t root, struct tree *tree) {
    TRY(read_processes(root, &tree->processes));
    for (size_t i = 0; i < tree->processes.count; i++) {
        const struct process *process = &tree->processes.items[i];
        TRY(read_descriptors(tree, process));
        TRY(read_mappings(tree, process));
        TRY(add_holding(tree, (struct holding){.process = process,
                                               .fd = HELD_AS_FOLDER,
                                               .link = text_format("/proc/%d/cwd", process->pid)}));
    }
    mark_foreign(tree);
    return 0;
}

void tree_free(struct tree *tree) {
    for (size_t i = 0; i < tree->count; i++) {
        free(tree->holdings[i].link);
        free(tree->holdings[i].target);
    }
    free(tree->holdings);
    process_list_free(&tree->processes);
    *tree = (struct tree){0};
}

bool holdings_are_of_one_file(const struct holding *a, const struct holding *b) {
    return a->status.stx_ino == b->status.stx_ino &&
           a->status.stx_dev_major == b->status.stx_dev_major &&
           a->status.stx_dev_minor == b->status.stx_dev_minor;
}

bool holding_is_plain_file(const struct holding *holding) {
    static const char *const memories[] = {"/memfd:", "/dev/zero", "/SYSV", "/[aio]",
                                           "/anon_hugepage"};
    if (!S_ISREG(holding->status.stx_mode) || holding->target[0] != '/')
        return false;
    for (size_t i = 0; holding->deleted && i < COUNT_OF(memories); i++)
        if (text_starts_with(holding->target, memories[i]))
            return false;
    struct statfs system = {0};
    (void)statfs(holding->link, &system);
    return system.f_type != PROC_SUPER_MAGIC && system.f_type != SYSFS_MAGIC &&
           system.f_type != CGROUP_SUPER_MAGIC && system.f_type != CGROUP2_SUPER_MAGIC;
}

bool holding_is_gpu_device(const struct holding *holding) {
    return S_ISCHR(holding->status.stx_mode) && strstr(holding->target, "nvidia");
}

const struct holding *tree_find(const struct tree *tree, const struct process *process,
                                bool (*matches)(const struct holding *)) {
    for (const struct holding *holding = tree->holdings; holding < tree_end(tree); holding++)
        if (holding->process == process && matches(holding))
            return holding;
    return NULL;
}

uint64_t holding_info(const struct holding *holding, const char *key) {
    AUTO_FREE char *name = text_format("fdinfo/%d", holding->fd);
    AUTO_FREE char *line = process_find_line(holding->process->pid, name, key);
    return line ? strtoull(line + strlen(key), NULL, 0) : 0;
}

int holding_borrow(const struct holding *holding) {
    AUTO_CLOSE int process = (int)syscall(SYS_pidfd_open, holding->process->pid, 0);
    return (int)syscall(SYS_pidfd_getfd, process, holding->fd, 0);
}

int holding_socket_option(const struct holding *holding, int option) {
    AUTO_CLOSE int socket = holding_borrow(holding);
    int value;
    return getsockopt(socket, SOL_SOCKET, option, &value, &(socklen_t){sizeof value}) < 0 ? -1
                                                                                          : value;
}

struct external_key holding_key(const struct holding *holding) {
    struct external_key key;
    (void)snprintf(key.text, sizeof key.text, "file[%llx:%llx]", holding->status.stx_mnt_id,
                   holding->status.stx_ino);
    return key;
}
