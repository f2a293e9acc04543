#include "tools/snapctl/process/tree.h"

#include <errno.h>
#include <inttypes.h>
#include <linux/magic.h>
#include <linux/major.h>
#include <sys/syscall.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "tools/snapctl/base/caller.h"
#include "tools/snapctl/base/folder_listing.h"
#include "tools/snapctl/base/output.h"

#define DELETED " (deleted)"

pid_t tree_root(pid_t pid) {
    while (process_is_snapctl(pid)) {
        AUTO_FREE pid_t *children = process_children(pid);
        if (!*children)
            break;
        pid = *children;
    }
    return pid;
}

static bool has_that_name(const struct file_ref *ref) {
    struct stat status;
    return stat(process_path(ref->process->pid, "root%s", ref->target).text, &status) == 0 &&
           status.st_ino == ref->status.stx_ino;
}

static void strip_deleted(struct file_ref *ref) {
    size_t length = strlen(ref->target);
    char *suffix = ref->target + length - MIN(length, strlen(DELETED));
    ref->deleted = strcmp(suffix, DELETED) == 0 && !has_that_name(ref);
    if (ref->deleted)
        *suffix = '\0';
}

static int fail_to_look(const char *link) {
    if (caller && errno == EACCES)
        return fail(OUTCOME_REFUSED,
                    "the agent cannot reach /proc%s; if that is on a FUSE file system, mount it "
                    "with allow_other",
                    link + strlen(proc_folder()));
    return fail_errno(errno, "cannot look at %s", link);
}

/* Takes over the link. A running process may let go of the thing at any moment. Root opens again
 * what a user held, so it looks at a duplicate, which the user cannot swap between two looks. */
static int add_file_ref(struct tree *tree, struct file_ref ref) {
    AUTO_FREE char *link = ref.link;
    char target[PATH_MAX + sizeof DELETED] = "";
    struct stat own;
    bool borrows = ref.fd >= 0 && ref.process->uid != 0 && !caller && geteuid() == 0;
    AUTO_CLOSE int duplicate = borrows ? file_ref_borrow(&ref) : -1;
    struct short_text ours = borrows ? descriptor_path(duplicate) : (struct short_text){0};
    const char *seen = borrows && (duplicate >= 0 || errno == EBADF) ? ours.text : link;
    if (readlink(seen, target, sizeof target - 1) < 0 || lstat(seen, &own) < 0 ||
        statx(AT_FDCWD, seen, 0, STATX_BASIC_STATS | STATX_MNT_ID, &ref.status) < 0)
        return errno == ENOENT || errno == ESRCH ? 0 : fail_to_look(link);
    TRY(array_reserve(&tree->refs, &tree->capacity, tree->count + 1, sizeof ref));
    ref.link = TAKE(link);
    ref.target = must(strdup(target));
    ref.readable = own.st_mode & S_IRUSR;
    ref.writable = own.st_mode & S_IWUSR && ref.fd != HELD_AS_FOLDER;
    ref.shared &= ref.writable;
    strip_deleted(&ref);
    tree->refs[tree->count++] = ref;
    return 0;
}

static int read_descriptors(struct tree *tree, const struct process *process) {
    AUTO_LISTING struct listing fds = listing_read(AT_FDCWD, process_path(process->pid, "fd").text);
    if (caller && fds.count < 0 && fds.count != -ENOENT &&
        fds.count != -ESRCH) /* as at its limit */
        return fail_errno(-fds.count, "cannot list the descriptors of process %d", process->pid);
    for (int i = 0; i < fds.count; i++) {
        int fd = (int)strtol(fds.entries[i]->d_name, NULL, 10);
        char *link = text_format("%s/%d/fd/%d", proc_folder(), process->pid, fd);
        TRY(add_file_ref(tree, (struct file_ref){.process = process, .fd = fd, .link = link}));
    }
    return 0;
}

/* A line reads "START-END rw-s OFFSET DEVICE INODE PATH". Of a private run with one file, one will
 * do. */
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
        previous = shared ? NULL : must(strdup(rest));
        char *link = text_format("%s/%d/map_files/%" PRIx64 "-%" PRIx64, proc_folder(),
                                 process->pid, start, end);
        TRY(add_file_ref(tree,
                         (struct file_ref){process, HELD_AS_MAPPING, link, .shared = shared}));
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
        tree->refs[i].foreign =
            !json_object_get(mounts, number_text(tree->refs[i].status.stx_mnt_id).text);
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

static int read_refs(struct tree *tree, bool with_mappings) {
    for (size_t i = 0; i < tree->processes.count; i++) {
        const struct process *process = &tree->processes.items[i];
        TRY(read_descriptors(tree, process));
        if (with_mappings)
            TRY(read_mappings(tree, process));
        for (const char *const *name = (const char *const[]){"cwd", "root", NULL}; *name; name++)
            TRY(add_file_ref(
                tree, (struct file_ref){
                          process, HELD_AS_FOLDER,
                          .link = must(strdup(process_path(process->pid, "%s", *name).text))}));
    }
    mark_foreign(tree);
    return 0;
}

int tree_read(pid_t root, struct tree *tree) {
    TRY(read_processes(root, &tree->processes));
    return read_refs(tree, true);
}

/* CRIU makes each process from its parent's main thread. */
static int add_copied(pid_t pid, struct process_list *list, size_t *capacity) {
    TRY(array_reserve(&list->items, capacity, list->count + 1, sizeof *list->items));
    TRY(process_read(pid, &list->items[list->count++]));
    AUTO_FREE pid_t *children = process_children(pid);
    for (const pid_t *child = children; *child; child++)
        TRY(add_copied(*child, list, capacity));
    return 0;
}

/* It makes one that is in a sibling's session from a helper, whose end leaves that to the init.
 * The init's first child is CRIU. */
int tree_read_copy(pid_t init, pid_t root, struct tree *tree) {
    size_t capacity = 0;
    TRY(add_copied(root, &tree->processes, &capacity));
    AUTO_FREE pid_t *children = process_children(init);
    for (const pid_t *child = children; *child; child++)
        if (child != children && *child != root)
            TRY(add_copied(*child, &tree->processes, &capacity));
    return read_refs(tree, false);
}

void tree_free(struct tree *tree) {
    for (size_t i = 0; i < tree->count; i++) {
        free(tree->refs[i].link);
        free(tree->refs[i].target);
    }
    free(tree->refs);
    process_list_free(&tree->processes);
    *tree = (struct tree){0};
}

bool file_refs_are_of_one_file(const struct file_ref *a, const struct file_ref *b) {
    return a->status.stx_ino == b->status.stx_ino &&
           a->status.stx_dev_major == b->status.stx_dev_major &&
           a->status.stx_dev_minor == b->status.stx_dev_minor;
}

long file_ref_magic(const struct file_ref *ref) {
    struct statfs system = {0};
    (void)statfs(ref->link, &system);
    return system.f_type;
}

int file_ref_seals(const struct file_ref *ref) {
    bool is_memfd = ref->deleted && text_starts_with(ref->target, "/memfd:");
    AUTO_CLOSE int fd = is_memfd ? open_as_caller(ref->link, 0) : -1;
    int seals = fd < 0 ? 0 : fcntl(fd, F_GET_SEALS);
    return MAX(seals, 0);
}

bool file_ref_is_plain_file(const struct file_ref *ref) {
    static const char *const memories[] = {"/memfd:", "/dev/zero", "/SYSV", "/[aio]",
                                           "/anon_hugepage"};
    if (!S_ISREG(ref->status.stx_mode) || ref->target[0] != '/')
        return false;
    for (size_t i = 0; ref->deleted && i < COUNT_OF(memories); i++)
        if (text_starts_with(ref->target, memories[i]))
            return false;
    long magic = file_ref_magic(ref);
    return magic != PROC_SUPER_MAGIC && magic != SYSFS_MAGIC && magic != CGROUP_SUPER_MAGIC &&
           magic != CGROUP2_SUPER_MAGIC;
}

bool file_ref_is_known_anonymous(const struct file_ref *ref) {
    static const char *const kinds[] = {"[eventfd]", "[eventpoll]", "[signalfd]",
                                        "[timerfd]", "inotify",     "[pidfd]"};
    bool found = false;
    for (size_t i = 0; text_starts_with(ref->target, ANONYMOUS) && i < COUNT_OF(kinds); i++)
        found |= strcmp(ref->target + strlen(ANONYMOUS), kinds[i]) == 0;
    return found;
}

bool file_ref_is_terminal(const struct file_ref *ref) {
    unsigned major = ref->status.stx_rdev_major;
    return S_ISCHR(ref->status.stx_mode) &&
           (major == TTY_MAJOR || major == TTYAUX_MAJOR ||
            major - UNIX98_PTY_SLAVE_MAJOR < UNIX98_PTY_MAJOR_COUNT);
}

pid_t file_ref_proc_pid(const struct file_ref *ref) {
    return text_starts_with(ref->target, "/proc/")
               ? (pid_t)strtol(ref->target + strlen("/proc/"), NULL, 10)
               : 0;
}

bool file_ref_is_gpu_device(const struct file_ref *ref) {
    return S_ISCHR(ref->status.stx_mode) && strstr(ref->target, "nvidia");
}

const struct file_ref *tree_find(const struct tree *tree, const struct process *process,
                                 bool (*matches)(const struct file_ref *)) {
    for (const struct file_ref *ref = tree->refs; ref < tree_end(tree); ref++)
        if (ref->process == process && matches(ref))
            return ref;
    return NULL;
}

char *file_ref_info_line(const struct file_ref *ref, const char *text) {
    return process_find_line(ref->process->pid, short_text("fdinfo/%d", ref->fd).text, text);
}

uint64_t file_ref_info(const struct file_ref *ref, const char *key) {
    AUTO_FREE char *line = file_ref_info_line(ref, key);
    return line ? strtoull(line + strlen(key), NULL, 0) : 0;
}

int file_ref_rights(const struct file_ref *ref) {
    if (S_ISDIR(ref->status.stx_mode))
        return ref->fd == HELD_AS_FOLDER ? X_OK : ref->readable ? R_OK : F_OK;
    if (S_ISFIFO(ref->status.stx_mode)) /* CRIU opens both ends */
        return R_OK | W_OK;
    if (ref->fd >= 0 && !ref->readable && file_ref_info(ref, "flags:") & O_APPEND)
        return W_OK; /* any other file is compared with what it was */
    return ref->writable ? R_OK | W_OK : R_OK;
}

int file_ref_borrow(const struct file_ref *ref) {
    AUTO_CLOSE int process = pid_open(ref->process->pid);
    caller_note_failure(process < 0);
    int fd = (int)syscall(SYS_pidfd_getfd, process, ref->fd, 0);
    caller_note_failure(fd < 0);
    return fd;
}

int file_ref_socket_option(const struct file_ref *ref, int option) {
    AUTO_CLOSE int socket = file_ref_borrow(ref);
    int value;
    return getsockopt(socket, SOL_SOCKET, option, &value, &(socklen_t){sizeof value}) < 0 ? -1
                                                                                          : value;
}

struct external_key file_ref_key(const struct file_ref *ref) {
    struct external_key key;
    (void)snprintf(key.text, sizeof key.text, "file[%llx:%llx]", ref->status.stx_mnt_id,
                   ref->status.stx_ino);
    return key;
}
