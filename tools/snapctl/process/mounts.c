#include "tools/snapctl/process/mounts.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/major.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "tools/snapctl/base/caller.h"
#include "tools/snapctl/base/folder_listing.h"
#include "tools/snapctl/base/mount_namespace.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/procfs.h"
#include "tools/snapctl/snapshot/metadata.h"

#ifndef MOUNT_ATTR_RDONLY /* glibc before 2.36 */
#include <linux/mount.h>
#endif

#define NULL_MINOR 3
#define CRIUS_FOLDER "/tmp" /* which it must be able to write, to learn what the kernel can do */

struct mount_record {
    char *path;
    uint64_t attributes; /* MOUNT_ATTR_ */
    int masks;           /* it is there only to hide what is beneath */
};

static void record_free(struct mount_record *record) {
    free(record->path);
}

/* A process under chroot() sees its paths from there. `jail` is empty for any other. */
static json_t *record_to_json(const struct mount_record *record, const char *jail) {
    AUTO_FREE char *path = text_format("%s%s", jail, record->path);
    return json_pack("{so sI sb}", "path", path_json(path), "attributes", record->attributes,
                     "masks", record->masks);
}

static int record_from_json(const json_t *json, struct mount_record *record) {
    json_t *path;
    TRY(metadata_unpack(json, "a mount", "{so sI sb}", "path", &path, "attributes",
                        &record->attributes, "masks", &record->masks));
    record->path = path_from_json(path);
    return record->path ? 0 : fail(OUTCOME_DAMAGED, "the snapshot's metadata misnames a mount");
}

/* It asks no file server, which might never answer. */
static int look_at(const char *path, struct statx *ret_status) {
    return statx(AT_FDCWD, path, AT_NO_AUTOMOUNT | AT_STATX_DONT_SYNC | AT_SYMLINK_NOFOLLOW,
                 STATX_TYPE | STATX_MODE | STATX_SIZE | STATX_MNT_ID, ret_status);
}

static const struct {
    const char *option;
    unsigned long flag;
    uint64_t attribute;
} restrictions[] = {{"ro", ST_RDONLY, MOUNT_ATTR_RDONLY},
                    {"nosuid", ST_NOSUID, MOUNT_ATTR_NOSUID},
                    {"nodev", ST_NODEV, MOUNT_ATTR_NODEV},
                    {"noexec", ST_NOEXEC, MOUNT_ATTR_NOEXEC}};

static uint64_t read_attributes(char *options) {
    uint64_t attributes = 0;
    for (const char *option; (option = strsep(&options, ","));)
        for (size_t i = 0; i < COUNT_OF(restrictions); i++)
            if (strcmp(option, restrictions[i].option) == 0)
                attributes |= restrictions[i].attribute;
    return attributes;
}

/* The kernel spells a space as \040, and likewise a tab, a newline and a backslash. */
static void unescape(char *path) {
    for (char *at = path; (at = strchr(at, '\\')) && strlen(at) > 3; at++) {
        *at = (char)strtol((char[]){at[1], at[2], at[3], 0}, NULL, 8);
        memmove(at + 1, at + 4, strlen(at + 4) + 1);
    }
}

/* Container runtimes and systemd hide a file under /dev/null or one with no mode, and a folder
 * under an empty tmpfs. In /proc, anything empty from another file system will do. lxcfs's files
 * only seem so. */
static bool is_mask(const struct mount_record *record, const char *inside,
                    const struct statx *status, bool is_bound, const char *rest) {
    bool is_tmpfs = strstr(rest, "- tmpfs ");
    bool covers_proc = is_bound && path_is_under(record->path, "/proc") &&
                       !strstr(rest, "- proc ") && !strstr(rest, "- fuse");
    if (S_ISCHR(status->stx_mode))
        return status->stx_rdev_major == MEM_MAJOR && status->stx_rdev_minor == NULL_MINOR &&
               strcmp(record->path, "/dev/null") != 0;
    if (!is_tmpfs && !covers_proc)
        return false;
    if (!S_ISDIR(status->stx_mode))
        return !(status->stx_mode & ACCESSPERMS) || (covers_proc && !status->stx_size);
    AUTO_LISTING struct listing listing = listing_read(AT_FDCWD, inside);
    return listing.count == 0 &&
           (record->attributes & MOUNT_ATTR_RDONLY || path_is_under(record->path, "/proc") ||
            path_is_under(record->path, "/sys"));
}

/* A line of mountinfo reads "ID PARENT DEVICE ROOT PATH OPTIONS ... - TYPE ...". */
struct mount_line {
    char *id, *parent, *device, *root, *path, *options, *rest;
};

static bool split(char *text, struct mount_line *line) {
    char **fields[] = {&line->id,   &line->parent, &line->device,
                       &line->root, &line->path,   &line->options};
    for (size_t i = 0; i < COUNT_OF(fields); i++)
        if (!(*fields[i] = strsep(&text, " ")) || !text)
            return false;
    line->rest = text;
    unescape(line->path);
    return true;
}

/* Whether the path leads to that mount, and not to one that covers it. */
static bool is_on_top(const struct mount_line *line, const char *path, struct statx *ret_status) {
    return look_at(path, ret_status) == 0 && ret_status->stx_mnt_id == strtoull(line->id, NULL, 10);
}

static json_t *describe(pid_t root, const char *jail, char *text) {
    struct mount_line line;
    if (!split(text, &line))
        return NULL;
    struct process_path inside = process_path(root, "root%s", line.path);
    struct statx status;
    if (!is_on_top(&line, inside.text, &status))
        return NULL;
    struct mount_record record = {line.path, .attributes = read_attributes(line.options)};
    record.masks = is_mask(&record, inside.text, &status, strcmp(line.root, "/") != 0, line.rest);
    return record_to_json(&record, jail);
}

/* For a folder that may lie within a mount. */
static json_t *describe_folder(pid_t root, const char *jail, char *path) {
    struct statvfs system;
    if (statvfs(process_path(root, "root%s", path).text, &system) < 0)
        return NULL;
    struct mount_record record = {path, 0, false};
    for (size_t i = 0; i < COUNT_OF(restrictions); i++)
        record.attributes |= system.f_flag & restrictions[i].flag ? restrictions[i].attribute : 0;
    return record.attributes ? record_to_json(&record, jail) : NULL;
}

void mounts_dump(pid_t root, json_t *metadata) {
    json_t *section = json_array();
    char jail[PATH_MAX] = "";
    if (readlink(process_path(root, "root").text, jail, sizeof jail - 1) > 1)
        json_add(section, describe_folder(root, jail, (char[]){""}));
    else
        *jail = '\0';
    AUTO_FCLOSE FILE *file = process_open(root, "mountinfo");
    AUTO_FREE char *line = NULL;
    for (size_t capacity = 0; file && getline(&line, &capacity, file) > 0;)
        json_add(section, describe(root, jail, line));
    struct statvfs system;
    if (statvfs(process_path(root, "root" CRIUS_FOLDER).text, &system) == 0 &&
        system.f_flag & ST_RDONLY)
        json_add(section, describe_folder(root, jail, (char[]){CRIUS_FOLDER}));
    json_put(metadata, "mounts", section);
}

typedef int mount_action(const struct mount_record *record, const struct statx *status);

/* Acts on each whose path is here. */
static int for_each(const json_t *metadata, bool is_last, mount_action *action) {
    const json_t *section = json_object_get(metadata, "mounts");
    for (size_t i = 0; i < json_array_size(section); i++) {
        CLEANUP(record_free) struct mount_record record = {0};
        struct statx status;
        TRY(record_from_json(json_array_get(section, i), &record));
        if (!action || (!is_last && (record.masks || path_is_under(record.path, "/proc"))) ||
            look_at(record.path, &status) < 0 || S_ISLNK(status.stx_mode))
            continue;
        if (!is_last)
            record.attributes &=
                strcmp(record.path, CRIUS_FOLDER) ? ~(uint64_t)MOUNT_ATTR_NOEXEC : 0;
        if (action(&record, &status) < 0 && errno != ENOENT)
            return fail_errno(errno, "cannot restrict %s as it was for the original", record.path);
    }
    return 0;
}

int mounts_check(const json_t *metadata) {
    return for_each(metadata, false, NULL);
}

/* Each needs a mount of its own first, or it would share the restrictions of the one around it. */
static int separate(const struct mount_record *record, const struct statx *status) {
    if (record->masks && S_ISDIR(status->stx_mode))
        return mount("mask", record->path, "tmpfs", MS_RDONLY, "mode=755");
    if (!record->masks && status->stx_attributes & STATX_ATTR_MOUNT_ROOT)
        return 0;
    return mount(record->masks ? "/dev/null" : record->path, record->path, NULL, MS_BIND | MS_REC,
                 NULL);
}

static int restrict_one(const struct mount_record *record, const struct statx *status) {
    (void)status;
    struct mount_attr change = {.attr_set = record->attributes};
    return change.attr_set ? (int)syscall(SYS_mount_setattr, AT_FDCWD, record->path,
                                          AT_NO_AUTOMOUNT, &change, sizeof change)
                           : 0;
}

int mounts_unshare(int *ret_namespace) {
    if (unshare(CLONE_NEWNS) < 0 || mount(NULL, "/", NULL, MS_REC | MS_SLAVE, NULL) < 0 ||
        (*ret_namespace = open(short_text("%s/thread-self/ns/mnt", proc_folder()).text,
                               O_RDONLY | O_CLOEXEC)) < 0)
        return fail_errno(errno, "cannot get a mount namespace for the copy");
    return 0;
}

int mounts_restore(const json_t *metadata) {
    TRY(for_each(metadata, false, separate));
    return for_each(metadata, false, restrict_one);
}

/* A mount within /proc, and a detached copy of it. */
struct proc_mount {
    char *path;
    int fd;
};

struct proc_mounts {
    struct proc_mount *items;
    size_t count, capacity;
};

static void proc_mounts_free(struct proc_mounts *mounts) {
    for (size_t i = 0; i < mounts->count; i++) {
        free(mounts->items[i].path);
        close_pointed(&mounts->items[i].fd);
    }
    free(mounts->items);
}

/* A pid means another process in the copy, and an automounter knows nothing of the copy's /proc. */
static bool belongs_in_new_proc(const struct mount_line *line) {
    return text_starts_with(line->path, "/proc/") &&
           !isdigit((unsigned char)line->path[strlen("/proc/")]) &&
           !strstr(line->rest, "- autofs ") && is_on_top(line, line->path, &(struct statx){0});
}

/* Root's copy can do without it, but a caller's must not see what it may hide. */
static int leave_out(const char *path) {
    if (errno == ENOENT)
        return 0;
    int result = fail_errno(errno, "cannot give the copy the mount at %s", path);
    if (!caller)
        print_warning("%s", failure_text());
    return caller ? result : 0;
}

/* Each is made a slave at once, or what is mounted on it would reach the restorer. */
static int clone_proc_mounts(struct proc_mounts *mounts) {
    AUTO_FCLOSE FILE *file =
        fopen(short_text("%s/thread-self/mountinfo", proc_folder()).text, "re");
    if (!file)
        return leave_out("/proc");
    AUTO_FREE char *text = NULL;
    struct mount_attr change = {.propagation = MS_SLAVE};
    struct mount_line line;
    for (size_t capacity = 0; getline(&text, &capacity, file) > 0;) {
        if (!split(text, &line) || !belongs_in_new_proc(&line))
            continue;
        TRY(array_reserve(&mounts->items, &mounts->capacity, mounts->count + 1,
                          sizeof *mounts->items));
        int fd = (int)syscall(SYS_open_tree, AT_FDCWD, line.path,
                              OPEN_TREE_CLONE | OPEN_TREE_CLOEXEC | AT_NO_AUTOMOUNT);
        if (fd >= 0 &&
            syscall(SYS_mount_setattr, fd, "", AT_EMPTY_PATH, &change, sizeof change) == 0) {
            mounts->items[mounts->count++] = (struct proc_mount){must(strdup(line.path)), fd};
            continue;
        }
        int result = leave_out(line.path);
        close_pointed(&fd);
        TRY(result);
    }
    return 0;
}

static int compare_paths(const void *a, const void *b) {
    return strcmp(((const struct proc_mount *)a)->path, ((const struct proc_mount *)b)->path);
}

int mounts_copy_proc(int namespace) {
    CLEANUP(proc_mounts_free) struct proc_mounts mounts = {0};
    TRY(clone_proc_mounts(&mounts));
    if (!mounts.count)
        return 0;
    qsort(mounts.items, mounts.count, sizeof *mounts.items, compare_paths); /* outer ones first */
    TRY(enter_mount_namespace(namespace));
    for (const struct proc_mount *it = mounts.items; it < mounts.items + mounts.count; it++)
        if (syscall(SYS_move_mount, it->fd, "", AT_FDCWD, it->path, MOVE_MOUNT_F_EMPTY_PATH) < 0)
            TRY(leave_out(it->path));
    return 0;
}

int mounts_finish(const json_t *metadata, int namespace) {
    TRY(enter_mount_namespace(namespace));
    TRY(for_each(metadata, true, separate));
    return for_each(metadata, true, restrict_one);
}
